version: "2"
run:
  build-tags: [cpython, xla, h100]
linters:
  default: standard
  enable: [errorlint, misspell, unconvert, unparam, wastedassign]
  settings:
    misspell:
      locale: ""
formatters:
  enable: [gofmt]
issues:
  max-issues-per-linter: 0
  max-same-issues: 0

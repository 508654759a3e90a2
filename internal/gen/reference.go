package main

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/meshcast/meshcast/autograd"
)

const referenceIntroduction = `# Op reference

Every op works on every layout. The last column says when an op has to gather an input; where it is
empty, the op moves data only to reconcile its operands' layouts.

| Python | Go | What it does | Gathers |
|---|---|---|---|
`

func reference(ops []*autograd.Op) string {
	var page strings.Builder
	page.WriteString("<!-- " + notice + " -->\n" + referenceIntroduction)
	for _, op := range ops {
		if op.Python == nil {
			continue
		}
		spellings := []string{
			fmt.Sprintf("`%s.%s(%s)`", op.Python[0], pythonName(op),
				cmp.Or(op.Handwritten, strings.Join(pythonParams(op, false), ", "))),
		}
		for _, place := range op.Python[1:] {
			spellings = append(spellings, "`"+place+"."+pythonName(op)+"`")
		}
		goName := ""
		if op.Go != "" {
			goName = "`" + op.Go + "`"
		}
		fmt.Fprintf(&page, "| %s | %s | %s | %s |\n", strings.Join(spellings, ", "),
			goName, strings.ReplaceAll(op.Doc, "|", `\|`), op.Gathers)
	}
	return page.String()
}

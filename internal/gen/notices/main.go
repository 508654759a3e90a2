// Notices writes the licences of all that a package links, from the sources that this toolchain would build it with.
// It fails if a linked module has none. Run it as go tool notices, which builds it for this machine whatever GOARCH is.
package main

import (
	"errors"
	"flag"
	"log"
	"os"
	"strings"
)

const preamble = `meshcast's compiled code has parts of the software below, under the terms that follow.
This file says nothing about the terms of meshcast itself.
`

// notice is one text, and what it applies to.
type notice struct{ owner, source, text string }

func render(notices []notice) string {
	var b strings.Builder
	b.WriteString(preamble)
	rule := strings.Repeat("=", 80)
	for _, n := range notices {
		b.WriteString("\n" +
			strings.Join([]string{rule, n.owner, n.source, rule, "", strings.Trim(n.text, "\n")}, "\n") + "\n")
	}
	return b.String()
}

func main() {
	log.SetFlags(0)
	var others []notice
	output, tags := flag.String("o", "", "the file to write"), flag.String("tags", "", "the build's tags")
	flag.Func("also", "OWNER=FILE: a notice of something that is no Go package", func(given string) error {
		owner, path, found := strings.Cut(given, "=")
		if !found {
			return errors.New("it has no =")
		}
		n, err := wholeFile(owner, path)
		others = append(others, n)
		return err
	})
	flag.Parse()
	if *output == "" || flag.NArg() != 1 {
		log.Fatal("usage: go tool notices -o FILE [-tags TAGS] [-also OWNER=FILE] PACKAGE")
	}
	notices, err := linkedNotices(".", *tags, flag.Arg(0))
	if err == nil {
		err = os.WriteFile(*output, []byte(render(append(notices, others...))), 0o644)
	}
	if err != nil {
		log.Fatal("notices: ", err)
	}
}

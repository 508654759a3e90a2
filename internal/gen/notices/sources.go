package main

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

var (
	comment        = regexp.MustCompile(`(?m)(?:^[ \t]*//.*\n)+|(?s:^[ \t]*/\*.*?\*/)`)
	commentMarks   = regexp.MustCompile(`(?m)^[ \t]*(?://|/\*+|\*+/?)?[ \t]*|[ \t]*(?:\*+/)?[ \t]*$`)
	claim          = regexp.MustCompile(`(?i)copyright(?:text:| \(c\)| ©)? +\d{4}.*`)
	legalParagraph = regexp.MustCompile(`(?i)copyright|licen[cs]e|permission|permitted|warrant|redistribut|endorse|liable`)
)

// statements returns the legal paragraphs of each comment that claims a copyright for anyone but the Go Authors,
// whose licence is always there.
func statements(source string) (found []string) {
	if !strings.Contains(source, "opyright") {
		return nil
	}
	for _, block := range comment.FindAllString(source, -1) {
		if !slices.ContainsFunc(claim.FindAllString(block, -1),
			func(line string) bool { return !strings.Contains(line, "The Go Authors") }) {
			continue
		}
		paragraphs := strings.Split(commentMarks.ReplaceAllString(block, ""), "\n\n")
		paragraphs = slices.DeleteFunc(paragraphs, func(text string) bool { return !legalParagraph.MatchString(text) })
		found = append(found, strings.TrimSpace(strings.Join(paragraphs, "\n\n")))
	}
	return found
}

// sourceNotices returns the notices that only comments have, such as Sun's in Go's math. Each comes once.
func (c *component) sourceNotices() (notices []notice, err error) {
	for _, p := range c.packages {
		for _, name := range slices.Concat(p.GoFiles, p.CgoFiles, p.CFiles, p.HFiles, p.SFiles) {
			path := filepath.Join(p.Dir, name)
			source, err := os.ReadFile(path)
			if err != nil {
				return nil, err
			}
			for _, text := range statements(string(source)) {
				if i := slices.IndexFunc(notices, func(n notice) bool { return n.text == text }); i >= 0 {
					notices[i].source += "\n" + c.nameOf(path)
				} else {
					notices = append(notices, notice{c.name, c.nameOf(path), text})
				}
			}
		}
	}
	return notices, nil
}

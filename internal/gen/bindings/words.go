package main

import (
	"regexp"
	"strings"
)

var (
	wordStart = regexp.MustCompile(`([a-z0-9])([A-Z])|([A-Z])([A-Z][a-z])`)
	camelCase = regexp.MustCompile(`\b\w+\b`)
)

// snake turns KVCacheNew into kv_cache_new.
func snake(name string) string {
	return strings.ToLower(wordStart.ReplaceAllString(strings.ReplaceAll(name, "DType", "Dtype"), "${1}${3}_${2}${4}"))
}

func pythonConstant(name string) string { return "_" + strings.ToUpper(snake(name)) }

// sentence turns the Go comment "Name does this." into "Does this.", and "Name is a thing." into "A thing.".
// The other names that it mentions are spelled as the map says.
func sentence(name, doc string, spellings map[string]string) string {
	text := strings.Join(strings.Fields(doc), " ")
	if rest, found := strings.CutPrefix(text, name+" "); found {
		for _, verb := range []string{"is ", "are "} {
			if thing, found := strings.CutPrefix(rest, verb); found && spellings[strings.Fields(thing)[0]] == "" {
				rest = thing
			}
		}
		text = strings.ToUpper(rest[:1]) + rest[1:]
	}
	return respell(text, spellings)
}

func respell(text string, spellings map[string]string) string {
	return camelCase.ReplaceAllStringFunc(strings.Join(strings.Fields(text), " "), func(word string) string {
		if spelled := spellings[word]; spelled != "" {
			return spelled
		}
		return word
	})
}

// functionSpellings spells the names of several words. One word, such as Backward, may just start a sentence.
func functionSpellings(functions []*function, prefix string) map[string]string {
	spellings := map[string]string{}
	for _, fn := range functions {
		if strings.Contains(snake(fn.name), "_") {
			spellings[fn.name] = prefix + snake(fn.name)
		}
	}
	return spellings
}

// fold joins the parts with spaces, in lines of at most about 116 columns, of which all but the first have the indent.
func fold(parts []string, indent string) string {
	lines := []string{parts[0]}
	for _, part := range parts[1:] {
		if last := &lines[len(lines)-1]; len(*last)+len(part) < 116 {
			*last += " " + part
		} else {
			lines = append(lines, indent+part)
		}
	}
	return strings.Join(lines, "\n")
}

package pattern

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/meshcast/meshcast/tokenizer/internal/chars"
)

const (
	escapeSyntax = `\\[pP]\{\w*\}|\\.|`
	lookAhead    = `(?!\S)`
)

var (
	// A lexeme is an escape, a class, a group of words in either case, the head of a group, a count or a character.
	lexemes = regexp.MustCompile(`(?s)` + escapeSyntax + `\[(?:\\.|[^\\\]])+\]|\(\?i:[a-zA-Z'|]+\)|` +
		`\(\?!\\S\)|\(\?<?.|\{\d+,\d*\}|\{\d+\}\??|.`)
	classLexemes = regexp.MustCompile(`(?s)` + escapeSyntax + `&&|.`)
	sameEscapes  = regexp.MustCompile(`^\\[rntf [:punct:]]$`)
	// Ignoring case, Oniguruma also matches these letters to one ligature.
	ligatures = regexp.MustCompile(`(?i)s[st]|f[fil]`)
	spaces    = spell(chars.Space)
)

// translate rewrites source in Go's syntax, with ahead in place of each look-ahead.
func translate(source, ahead string) (string, error) {
	var out strings.Builder
	depth := 0
	parts := lexemes.FindAllString(source, -1)
	for i, part := range parts {
		translated, ok := part, true
		switch {
		case part == lookAhead:
			// Nothing may be matched after it, since it consumes a character.
			translated, ok = ahead, depth == 0 && (i == len(parts)-1 || parts[i+1] == "|")
		case part == "(" || part == "(?:":
			translated = "(?:"
			depth++
		case part == ")":
			depth--
		case part[0] == '(':
			ok = strings.HasPrefix(part, "(?i:") && !ligatures.MatchString(part)
		case part[0] == '\\':
			translated, ok = escape(part)
		case part == "[" || part == "{" || part == "^" || part == "$":
			ok = false
		case part[0] == '[':
			translated, ok = class(part)
		case part[0] == '{':
			ok = !strings.HasSuffix(part, "?")
		}
		if !ok {
			return "", fmt.Errorf("it uses %s", part)
		}
		out.WriteString(translated)
	}
	return out.String(), nil
}

func escape(part string) (string, bool) {
	if members, ok := named(part); ok {
		return "[" + members + "]", true
	}
	opposite := strings.NewReplacer(`\S`, `\s`, `\D`, `\d`, `\P`, `\p`).Replace(part)
	if members, ok := named(opposite); ok {
		return "[^" + members + "]", true
	}
	return part, sameEscapes.MatchString(part)
}

func class(source string) (string, bool) {
	parts := classLexemes.FindAllString(source[1:len(source)-1], -1)
	out := slices.Clone(parts)
	for i, part := range parts {
		members, isSet := named(part)
		switch {
		case isSet &&
			(i > 1 && parts[i-1] == "-" || i == 1 && parts[0] == "-" || i < len(parts)-2 && parts[i+1] == "-"):
			return "", false
		case isSet:
			out[i] = members
		case part == "[" || part == "&&" || part[0] == '\\' && !sameEscapes.MatchString(part):
			return "", false
		}
	}
	return "[" + strings.Join(out, "") + "]", source != "[^]"
}

// named spells out the members of a class that an escape names.
func named(escape string) (string, bool) {
	switch escape {
	case `\s`:
		return spaces, true
	case `\d`:
		return spell(chars.Categories["Nd"]), true
	case `\p{L}`:
		all := chars.Categories
		return spell(slices.Concat(all["Lu"], all["Ll"], all["Lt"], all["Lm"], all["Lo"])), true
	}
	name, isCategory := strings.CutPrefix(escape, `\p{`)
	set, known := chars.Categories[strings.TrimSuffix(name, "}")]
	return spell(set), isCategory && known
}

func spell(set chars.Set) string {
	var out strings.Builder
	for _, span := range set {
		fmt.Fprintf(&out, `\x{%x}-\x{%x}`, span[0], span[1])
	}
	return out.String()
}

package main

import (
	"fmt"
	"regexp"
)

// auditSource lists the functions of the generated Go source, which reflection cannot find.
func auditSource(goSource string) string {
	source := fmt.Sprintf("// %s\n\npackage goapi\n\nimport mc \"github.com/meshcast/meshcast\"\n\nvar functions = []any{\n", notice)
	for _, match := range regexp.MustCompile(`(?m)^func (\w+)\(`).FindAllStringSubmatch(goSource, -1) {
		source += "\tmc." + match[1] + ",\n"
	}
	return source + "}\n"
}

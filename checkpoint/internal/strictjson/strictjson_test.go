package strictjson

import (
	"strings"
	"testing"
)

func TestRepeatedKeys(t *testing.T) {
	for text, repeated := range map[string]string{
		`{"a":1,"a":2}`:                       `"a"`,
		`{"a":1,"\u0061" :2}`:                 `"a"`,
		`[{"a":{"b":1},"c":[{"b":1}],"a":0}]`: `"a"`,
		`{"x":[1,{"\"":"}","\"":"{"}]}`:       `"\""`,
		`{"a\\":1,"b":"\\","a\\":2}`:          `"a\\"`,
		`{"a":{"a":{"a":1}},"b":{"a":"a"}}`:   "",
		`[{"a":1},{"a":1},"a","a"]`:           "",
		`{"a":"\",\"a\":","b":":"}`:           "",
	} {
		_, err := Parse([]byte(text))
		want := "the key " + repeated + " appears twice"
		if (err == nil) != (repeated == "") || err != nil && !strings.Contains(err.Error(), want) {
			t.Errorf("%s gave %v, but its repeated key is %s", text, err, repeated)
		}
	}
}

// Package tinymodel writes Hugging Face folders with small random models.
package tinymodel

import (
	"encoding/json"
	"maps"
	"os"
	"path/filepath"

	mc "github.com/meshcast/meshcast"
	"github.com/meshcast/meshcast/internal/modelconfig"
)

// Object is one in JSON.
type Object = map[string]any

// Vocabulary counts the tokens of every model, and Positions its positions.
const Vocabulary, Positions = 256, 96

func check(err error) {
	if err != nil {
		panic(err)
	}
}

// Write puts a value in a JSON file.
func Write(path string, value any) {
	text, err := json.Marshal(value)
	check(err)
	check(os.MkdirAll(filepath.Dir(path), 0o755))
	check(os.WriteFile(path, text, 0o644))
}

// In fills a folder with a "bert", a "gpt2" or a "llama", and returns it.
// The tokens are letters for the first, and bytes for the others.
func In(folder, family string, changes Object) string {
	config := Object{
		"model_type": family, "vocab_size": Vocabulary, "max_position_embeddings": Positions,
		"hidden_size": 32, "num_attention_heads": 4, "num_hidden_layers": 2,
	}
	if family != "gpt2" {
		config["intermediate_size"] = 40
	}
	maps.Copy(config, changes)
	Write(filepath.Join(folder, "config.json"), config)
	text, _ := json.Marshal(config)
	settings, _, err := modelconfig.Read(family, text)
	check(err)
	weights, source := map[string]*mc.Tensor{}, mc.WithGenerator(mc.NewGenerator(1))
	for _, w := range settings.Weights() {
		weights[w.Key] = mc.Randn(w.Shape, source).Mul(0.3)
		if w.Start == modelconfig.Ones {
			weights[w.Key] = weights[w.Key].Add(1)
		}
	}
	check(mc.Save(weights, filepath.Join(folder, "model.safetensors")))
	tokenizer := byBytes()
	if family == "bert" {
		tokenizer = byLetters()
	}
	Write(filepath.Join(folder, "tokenizer.json"), tokenizer)
	return folder
}

func byLetters() Object {
	ids := map[string]int{"[UNK]": 0, "[CLS]": 1, "[SEP]": 2}
	for letter := 'a'; letter <= 'z'; letter++ {
		ids[string(letter)], ids["##"+string(letter)] = len(ids), len(ids)+1
	}
	return Object{
		"pre_tokenizer":  Object{"type": "BertPreTokenizer"},
		"post_processor": Object{"type": "BertProcessing", "cls": []any{"[CLS]", 1}, "sep": []any{"[SEP]", 2}},
		"decoder":        Object{"type": "WordPiece", "prefix": "##", "cleanup": true},
		"model": Object{
			"type": "WordPiece", "vocab": ids, "unk_token": "[UNK]",
			"continuing_subword_prefix": "##", "max_input_chars_per_word": 100,
		},
	}
}

func byBytes() Object {
	ids, spare := map[string]int{}, rune(256)
	for b := range rune(256) {
		shown := b
		// Byte-level BPE moves what does not print to the code points after the bytes.
		if b <= ' ' || b >= 0x7f && b <= 0xa0 || b == 0xad {
			shown, spare = spare, spare+1
		}
		ids[string(shown)] = int(b)
	}
	level := Object{"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": true, "use_regex": true}
	return Object{
		"pre_tokenizer": level, "decoder": level, "model": Object{"type": "BPE", "vocab": ids, "merges": []string{}},
	}
}

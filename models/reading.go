package models

import (
	"encoding/json"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/meshcast/meshcast/tokenizer"
)

// reading is how sentence-transformers makes ids of a text. Three files have a say in it.
type reading struct {
	// maxTokens is 0 if no file has a limit. It is a float since "no limit" is often written as 1e30.
	maxTokens  float64
	lowersCase bool
	// normalizer has the settings of a BertNormalizer that tokenizer_config.json states, and so overrules.
	normalizer map[string]any
}

// transformerConfigs are the names that the Transformer module's file has had.
var transformerConfigs = []string{"bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"}

func readReading(folder string, hasModules bool) (r reading, err error) {
	var config map[string]any
	if err := readOptional(folder, "tokenizer_config.json", &config); err != nil {
		return r, err
	}
	if side := config["truncation_side"]; side != nil && side != "right" {
		return r, fmt.Errorf("the truncation_side of tokenizer_config.json must be right, got %.40v", side)
	}
	r.maxTokens, _ = config["model_max_length"].(float64)
	// Other classes take tokenizer.json as it is.
	if class, _ := config["tokenizer_class"].(string); class == "" || strings.Contains(class, "BertTokenizer") {
		r.normalizer = map[string]any{}
		for key, own := range map[string]string{
			"do_lower_case": "lowercase", "strip_accents": "strip_accents",
			"tokenize_chinese_chars": "handle_chinese_chars",
		} {
			if value, isStated := config[key]; isStated {
				r.normalizer[own] = value
			}
		}
	}
	if hasModules {
		err = r.readTransformer(folder)
	}
	if err == nil && r.maxTokens != 0 && r.maxTokens < 1 {
		err = fmt.Errorf("max_seq_length and model_max_length must be at least 1, got %v", r.maxTokens)
	}
	return r, err
}

// readTransformer refuses each setting that it does not know to leave the vectors as they are.
func (r *reading) readTransformer(folder string) error {
	var config map[string]any
	var file string
	for _, name := range transformerConfigs {
		file = "sentence_" + name + "_config.json"
		if err := readOptional(folder, file, &config); err != nil {
			return err
		} else if len(config) > 0 {
			break
		}
	}
	for _, key := range slices.Sorted(maps.Keys(config)) {
		value := config[key]
		number, isNumber := value.(float64)
		members, isObject := value.(map[string]any)
		switch {
		case key == "max_seq_length" && isNumber:
			r.maxTokens = number
		case key == "do_lower_case" && (value == true || value == false):
			r.lowersCase = value == true
		case key == "transformer_task" && value == "feature-extraction",
			key == "module_output_name" && value == "token_embeddings":
		case key == "modality_config" && len(members) == 1 && givesStates(members["text"]):
		case key == "unpad_inputs", value == nil, isObject && len(members) == 0:
		default:
			return fmt.Errorf("the %.40q of %s is not supported, got %.80s", key, file, fmt.Sprint(value))
		}
	}
	return nil
}

func givesStates(modality any) bool {
	members, _ := modality.(map[string]any)
	return members["method"] == "forward" && members["method_output_name"] == "last_hidden_state"
}

// loadTokenizer reads tokenizer.json with the changes that the other files make to its normalizer.
func (r *reading) loadTokenizer(folder string) (*tokenizer.Tokenizer, error) {
	const maxBytes = 64 << 20
	text, err := readFile(folder, "tokenizer.json", maxBytes)
	if err != nil {
		return nil, err
	}
	var file map[string]json.RawMessage
	var normalizer map[string]any
	if json.Unmarshal(text, &file) != nil || file == nil ||
		file["normalizer"] != nil && json.Unmarshal(file["normalizer"], &normalizer) != nil {
		// The tokenizer says best what is wrong.
		return tokenizer.Parse(text)
	}
	if normalizer["type"] == "BertNormalizer" {
		maps.Copy(normalizer, r.normalizer)
	}
	if r.lowersCase {
		normalizer = map[string]any{
			"type": "Sequence", "normalizers": []any{map[string]any{"type": "Lowercase"}, normalizer},
		}
	}
	if file["normalizer"], err = json.Marshal(normalizer); err == nil {
		text, err = json.Marshal(file)
	}
	if err != nil {
		return nil, err
	}
	return tokenizer.Parse(text)
}

package modelconfig

import (
	"fmt"
	"maps"
	"slices"
	"strings"
)

// harmless lists the keys that change nothing that any family computes here.
var harmless = []string{
	// Where the model came from.
	"_commit_hash", "_name_or_path", "name_or_path", "architectures", "transformers_version",
	"transformers.js_config", "tokenizer_class", "finetuning_task", "task_specific_params", "prefix",
	// How transformers runs it, and what it returns.
	"dtype", "torch_dtype", "use_bfloat16", "torchscript", "tf_legacy_loss", "use_cache", "gradient_checkpointing",
	"attn_implementation", "_attn_implementation", "_attn_implementation_autoset", "_attn_implementation_internal",
	"experts_implementation", "_experts_implementation", "_experts_implementation_internal",
	"chunk_size_feed_forward", "return_dict", "output_attentions", "output_hidden_states", "output_past",
	// Task heads.
	"id2label", "label2id", "num_labels", "_num_labels", "problem_type", "classifier_dropout", "loss_type",
	// What generate takes as arguments, or does not return.
	"eos_token_ids", "max_length", "output_scores", "return_dict_in_generate",
	// What matters only to sampling or to beams, which have a warning of their own.
	"temperature", "top_k", "top_p", "typical_p", "epsilon_cutoff", "eta_cutoff",
	"early_stopping", "length_penalty", "diversity_penalty", "num_beam_groups",
}

// harmlessAt has keys that are harmless at their defaults, which old configs spell out.
var harmlessAt = map[string]any{
	"is_encoder_decoder": false, "tie_encoder_decoder": false, "do_sample": false, "remove_invalid_values": false,
	"num_beams": 1.0, "num_return_sequences": 1.0, "repetition_penalty": 1.0, "encoder_repetition_penalty": 1.0,
	"min_length": 0.0, "no_repeat_ngram_size": 0.0, "encoder_no_repeat_ngram_size": 0.0,
	"bad_words_ids": nil, "suppress_tokens": nil, "begin_suppress_tokens": nil,
	"exponential_decay_length_penalty": nil, "cross_attention_hidden_size": nil,
	"forced_bos_token_id": nil, "forced_eos_token_id": nil,
}

func (t modelType) isHarmless(key string, value any) bool {
	for _, table := range []map[string]any{harmlessAt, t.harmlessAt} {
		if usual, known := table[key]; known {
			return value == nil || equals(value, usual)
		}
	}
	return strings.HasSuffix(key, "_token_id") || slices.Contains(harmless, key) || slices.Contains(t.harmless, key)
}

// warnOfTheRest names the keys that nothing has read.
func (r *reader) warnOfTheRest(t modelType) {
	const shown = 20
	var names []string
	for _, key := range slices.Sorted(maps.Keys(r.members)) {
		if !r.seen[key] && !t.isHarmless(key, r.members[key]) {
			names = append(names, fmt.Sprintf("%.80q", r.path+key))
		}
	}
	if len(names) > shown {
		names = append(names[:shown], fmt.Sprintf("and %d more", len(names)-shown))
	}
	if len(names) > 0 {
		r.warn("these keys of the config are ignored, and are not known to be harmless: %s", strings.Join(names, ", "))
	}
}

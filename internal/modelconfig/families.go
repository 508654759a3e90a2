package modelconfig

import "math"

var bert = modelType{
	name: "bert", class: "Bert",
	read: func(r *reader, s *Settings) {
		r.only("position_embedding_type", "absolute", nil)
		r.only("is_decoder", false)
		r.only("is_causal", false, nil)
		s.Vocabulary = r.size("vocab_size", 30522)
		s.Positions = r.size("max_position_embeddings", 512)
		s.TokenTypes = r.size("type_vocab_size", 2)
		s.Layers = r.count("num_hidden_layers", 12, MaxLayers)
		s.Width = r.size("hidden_size", 768)
		s.Heads = r.divisor("num_attention_heads", 12, "the width", s.Width)
		s.Hidden = r.size("intermediate_size", 3072)
		s.Activation = r.activation("hidden_act", "gelu")
		s.Eps = r.number("layer_norm_eps", 1e-12)
		s.Padding = r.row("pad_token_id", new(0), s.Vocabulary)
		s.Dropout = r.rate("hidden_dropout_prob", 0.1)
		s.EmbeddingDropout = s.Dropout
		s.AttentionDropout = r.rate("attention_probs_dropout_prob", 0.1)
		s.Parameters = s.usualParameters()
	},
	harmless: []string{
		// These are for the pooler and the heads.
		"tie_word_embeddings", "pooler_fc_size", "pooler_num_attention_heads", "pooler_num_fc_layers",
		"pooler_size_per_head", "pooler_type",
		// Google's first configs have this, and no code reads it.
		"directionality",
	},
}

var gpt2 = modelType{
	name: "gpt2", class: "GPT2",
	aliases: map[string]string{
		"n_embd": "hidden_size", "n_positions": "max_position_embeddings",
		"n_head": "num_attention_heads", "n_layer": "num_hidden_layers",
	},
	read: func(r *reader, s *Settings) {
		r.only("scale_attn_weights", true)
		r.only("scale_attn_by_inverse_layer_idx", false)
		r.only("is_causal", true)
		// With these, transformers' cache forgets old tokens.
		r.unset("sliding_window")
		r.unset("attention_chunk_size")
		s.Vocabulary = r.size("vocab_size", 50257)
		s.Positions = r.size("n_positions", 1024)
		s.Layers = r.count("n_layer", 12, MaxLayers)
		s.Width = r.size("n_embd", 768)
		s.Heads = r.divisor("n_head", 12, "the width", s.Width)
		s.Hidden = r.sizeOrNull("n_inner", 4*s.Width)
		s.Activation = r.activation("activation_function", "gelu_new")
		s.Eps = r.number("layer_norm_epsilon", 1e-5)
		s.IsTied = r.flag("tie_word_embeddings", true)
		s.Dropout = r.rate("resid_pdrop", 0.1)
		s.EmbeddingDropout = r.rate("embd_pdrop", 0.1)
		s.AttentionDropout = r.rate("attn_pdrop", 0.1)
		s.ResidualDeviation = s.Deviation / math.Sqrt(float64(2*s.Layers))
		s.Parameters = s.usualParameters()
	},
	harmless: []string{
		// These are for the other heads.
		"summary_activation", "summary_first_dropout", "summary_last_dropout", "summary_proj_to_labels",
		"summary_type", "summary_use_proj", "hidden_dropout",
		// This changes only 16-bit rounding.
		"reorder_and_upcast_attn",
		// transformers does not read these.
		"n_ctx", "n_special", "predict_special_tokens", "is_decoder",
	},
}

package pretrained

import "github.com/meshcast/meshcast/nn"

// Plan returns the tensor-parallel plan for a family, or for a type of model in it.
// It cuts heads, hidden units and the vocabulary, and deals out any experts.
func Plan(family string, hasExperts bool) map[string]nn.Style {
	plan := map[string]nn.Style{}
	add := func(style nn.Style, prefix string, names ...string) {
		for _, name := range names {
			plan[prefix+name] = style
		}
	}
	if family == "bert" || family == "gpt2" {
		add(nn.RowWise, "", "tokens")
		add(nn.ColWise, "layers.*.", "query", "key", "value", "up")
		add(nn.RowWise, "layers.*.", "out", "down")
		if family == "gpt2" {
			add(nn.ColWise, "", "head")
		}
		return plan
	}
	const layers = "model.layers.*."
	add(nn.RowWise, "", "model.embed_tokens")
	add(nn.ColWise, "", "lm_head")
	add(nn.ColWise, layers, "q_proj", "k_proj", "v_proj")
	add(nn.RowWise, layers, "o_proj")
	if hasExperts {
		add(nn.Expert, layers, "mlp")
	} else {
		add(nn.ColWise, layers, "gate_proj", "up_proj")
		add(nn.RowWise, layers, "down_proj")
	}
	return plan
}

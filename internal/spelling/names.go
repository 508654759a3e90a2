package spelling

import (
	"cmp"
	"go/token"
	"maps"
	"strings"
	"sync"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
)

// Exported returns a snake-case name as Go exports it.
func Exported(name string) string {
	if spelled, ok := map[string]string{"dtype": "DType", "keepdims": "KeepDims"}[name]; ok {
		return spelled
	}
	words := strings.Split(name, "_")
	for i, word := range words {
		words[i] = strings.ToUpper(word[:1]) + word[1:]
	}
	return strings.Join(words, "")
}

// Parameter returns a snake-case name as a Go function declares it.
func Parameter(name string) string {
	first, rest, found := strings.Cut(name, "_")
	if found {
		first += Exported(rest)
	}
	if token.IsKeyword(first) {
		return first + "Value"
	}
	return first
}

// entry is a Go function, with its spelling of the names in its messages.
type entry struct {
	name  string
	words map[string]string
}

var (
	optimizerWords = map[string]string{
		"lr": "LR", "weight_decay": "WeightDecay", "momentum": "Momentum",
		"dampening": "Dampening", "nesterov": "Nesterov",
		"betas": "Betas", "eps": "Eps", "amsgrad": "AMSGrad", "param_groups": "groups", "params": "parameters",
	}
	pipelineWords = map[string]string{
		"split_at": "splitAt", "loss_fn": "the loss function", "microbatches": "Microbatches", "schedule": "Schedule",
	}
	planWords = map[string]string{
		"loss_fn": "forward", "ranks": "Ranks", "memory": "Memory", "time_limit": "TimeLimit",
	}
	clusterWords = map[string]string{
		"devices_per_node": "DevicesPerNode", "flops": "FLOPs", "memory_bandwidth": "MemoryBandwidth",
		"link_bandwidth": "LinkBandwidth", "network_bandwidth": "NetworkBandwidth",
	}
	normWords = map[string]string{"normalized_shape": "shape"}
)

// handWritten has the functions that no op's record names.
var handWritten = map[string]entry{
	"getitem": {name: "At"}, "setitem": {name: "Set"}, "copy_": {name: "CopyFrom"},
	// SplitAt shares this op.
	"split":        {"Split", map[string]string{"indices_or_sections": "parts", "axis": "WithAxis"}},
	"shard_tensor": {name: "Distribute"}, "reshard": {name: "Reshard"}, "to_device": {name: "ToDevice"},
	"dtensor_from_fn": {name: "On"}, "dtensor_from_local": {name: "FromLocal"}, "recompute": {name: "Recompute"},
	"local_map":   {"LocalMap", map[string]string{"in_placements": "In", "out_placements": "Out", "fn": "Fn"}},
	"ProcessMesh": {"NewMesh", map[string]string{"ids": "ranks", "dim_names": "dimNames"}},
	"result_type": {name: "ResultType"}, "broadcast_shapes": {name: "BroadcastShapes"},

	"backward":      {"Backward", map[string]string{"gradient": "Seeds"}},
	"grad":          {"Grad", map[string]string{"grad_outputs": "Seeds"}},
	"requires_grad": {name: "SetRequiresGrad"}, "register_hook": {name: "RegisterHook"},
	"Parameter": {name: "NewParameter"},

	"Linear":    {"NewLinear", map[string]string{"in_features": "in", "out_features": "out"}},
	"Embedding": {"NewEmbedding", map[string]string{"num_embeddings": "rows", "embedding_dim": "width"}},
	"LayerNorm": {"NewLayerNorm", normWords}, "RMSNorm": {"NewRMSNorm", normWords},
	"MoE":     {"NewMoE", map[string]string{"top_k": "topK", "num_experts": "experts"}},
	"normal_": {name: "FillNormal"}, "uniform_": {name: "FillUniform"},
	"to": {name: "CastModule"}, "materialize": {name: "Materialize"},
	"parallelize": {name: "Parallelize"}, "shard_layer": {name: "ShardLayer"}, "shard_dataloader": {name: "ShardBatch"},

	"SGD": {"SGD", optimizerWords}, "Adam": {"Adam", optimizerWords}, "AdamW": {"AdamW", optimizerWords},
	"SGD.step": {name: "SGD.Step"}, "Adam.step": {name: "Adam.Step"}, "AdamW.step": {name: "AdamW.Step"},
	"zero_grad": {name: "ZeroGrad"}, "no_sync": {name: "NoSync"}, "state_dict": {name: "StateDict"},
	"shard_optimizer": {"Optimizer.Shard", map[string]string{"bucket_mb": "BucketMB"}},
	"clip_grad_norm_": {"ClipGradNorm", map[string]string{"max_norm": "maxNorm", "norm_type": "order"}},
	"WarmupCosineLR": {
		"WarmupCosine",
		map[string]string{"warmup_steps": "WarmupSteps", "total_steps": "TotalSteps", "min_ratio": "MinRatio"},
	},

	"save": {name: "Save"}, "load": {name: "Load"}, "save_state_dict": {name: "SaveState"},
	"load_state_dict": {name: "LoadStateDict"},
	"compile":         {name: "Compile"}, "cached_attention": {name: "KVCache.Attend"},
	"truncate": {name: "KVCache.Truncate"},
	"pipeline": {"NewPipeline", pipelineWords}, "Pipeline.step": {"Pipeline.Step", pipelineWords},
	"auto_plan": {"AutoPlan", planWords}, "Plan.load": {name: "LoadPlan"}, "Plan.apply": {name: "ShardingPlan.Apply"},
	"estimate": {"EstimateStep", clusterWords}, "Cluster.preset": {"ClusterPreset", clusterWords},
	"Cluster.measure": {name: "MeasureCluster"},
	"barrier":         {name: "Barrier"}, "set_timeout": {name: "SetTimeout"},
	"set_num_threads": {name: "SetNumThreads"},
	"memory_stats":    {name: "ReadRankMemoryStats"},
}

// entries has each Go function by the name that errors carry. It waits until the ops are registered.
var entries = sync.OnceValue(func() map[string]entry {
	all := map[string]entry{}
	for _, op := range autograd.Ops() {
		if op.Go == "" {
			continue
		}
		words := map[string]string{}
		for _, p := range op.Params {
			words[p.Name] = spelled(p)
		}
		all[op.Name] = entry{op.Go, words}
		// The op that has this name for its own comes first.
		if _, taken := all[cmp.Or(op.Called, op.Name)]; !taken {
			all[op.Called] = all[op.Name]
		}
	}
	maps.Copy(all, handWritten)
	return all
})

func spelled(p bridge.Param) string {
	if p.Optional {
		return "With" + Exported(p.Name)
	}
	return Parameter(p.Name)
}

// goName also knows the gradient of an op. It leaves alone the name of a user's op.
func goName(op string) string {
	if e, ok := entries()[op]; ok {
		return e.name
	}
	if forward, ok := strings.CutSuffix(op, "_backward"); ok && entries()[forward].name != "" {
		return "the gradient of " + entries()[forward].name
	}
	return op
}

package spelling

import "strings"

var phrases = strings.NewReplacer(phraseBook...)

// phraseBook has the advice that differs in Go. Each is long enough not to be part of a user's path or key.
var phraseBook = []string{
	// Gradients
	"pass allow_unused=True to get None", "pass AllowUnused() to get nil",
	"pass retain_graph=True", "pass RetainGraph()",
	"; pass requires_grad=False", "",
	"requires_grad needs a floating-point tensor", "a gradient needs a floating-point tensor",
	"requires_grad can be turned off on a leaf only; use detach",
	"the gradient can be turned off on a leaf only; use Detach",
	"hooks or requires_grad of", "hooks or RequiresGrad of",
	"can be written only under no_grad", "can be written only by Update, or in a NoGrad scope",
	"call step under no_grad", "call Step in a NoGrad scope",
	"give it one with register_backward", "set Backward in its CustomOpDef",
	"declare it with infer", "declare it with Infer",
	"so infer must give", "so Infer must give",

	// Tensors
	"make one with asarray", "make one with FromSlice or Scalar",
	" with astype", " with AsType",
	" with to_device", " with ToDevice",
	" a tuple of ", " a slice of ",
	"a list of tensors", "a slice of tensors",
	"a list of placements, or a dict of them by mesh dim name", "a slice of placements",
	"must hold integers or None", "must hold integers",
	"integers, slices, None, ..., bools", "integers, Spans, NewAxis, Ellipsis, bools",
	"integers, slices, None and ...", "integers, Spans, NewAxis and Ellipsis",
	"pass enable_gqa=True", "pass WithEnableGqa(true)",
	"or pass generator=", "or pass WithGenerator",
	"; pass indices for unequal parts", "; use SplitAt for unequal parts",
	"use the module's load_state_dict, or write to a clone()", "use LoadStateDict, or write to a Clone",
	"materialize its module", "call Materialize on its module",
	"materialize the module first", "call Materialize first",

	// Meshes and processes
	"with dist.shard_tensor or dist.reshard", "with Distribute or Reshard",
	"with dist.reshard", "with Reshard",
	"use dist.dtensor_from_local", "use FromLocal",
	"local_map runs on", "LocalMap runs on",
	"inside recompute, local_map or dtensor_from_fn", "inside Recompute or LocalMap",
	`the conversion policy is "error"`, "the conversion policy is PolicyError",
	"(set_timeout changes it)", "(SetTimeout changes it)",
	"=0 before it is imported", "=0",
	"pass exact=False", "set PipelineOptions.Inexact",
	", or perhaps less with pipeline=True", "",
	"call pipeline before shard_optimizer", "call NewPipeline before Optimizer.Shard",
	"give parallelize the whole mesh", "give Parallelize the whole mesh",

	// Optimizers and files
	"betas, eps, amsgrad and the kind of decay serve", "Betas, Eps, AMSGrad and DecayAs serve",
	"momentum, dampening and nesterov serve", "Momentum, Dampening and Nesterov serve",
	"the betas and eps are 0", "Betas and Eps are 0",
	"from the algorithm's defaults", "from the algorithm's Defaults()",
	"; read it with load", "; read it with Load",
	"which load would find first", "which Load would find first",
}

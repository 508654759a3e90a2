package api

import (
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/optim"
	"github.com/meshcast/meshcast/pyapi/internal/handles"
)

func optimizerOf(id int64) *optim.Optimizer { return handles.Get[*optim.Optimizer](id, "an optimizer") }

// NewOptimizer returns the id of an optimizer with no parameters yet.
func NewOptimizer(algorithm string) (optimizer int64, err error) {
	defer guard(&err)
	return handles.Add(optim.New(optim.Algorithm(algorithm))), nil
}

// AddParamGroup adds parameters that share their options.
func AddParamGroup(scope, optimizer int64, parameters, options string) (ok bool, err error) {
	defer guard(&err)
	optimizerOf(optimizer).AddGroup(handles.Scope(scope), decodeTensors(parameters), decode[optim.Options](options))
	return true, nil
}

// SetOptimizerOptions replaces each group's options.
func SetOptimizerOptions(scope, optimizer int64, groups string) (ok bool, err error) {
	defer guard(&err)
	optimizerOf(optimizer).SetOptions(handles.Scope(scope), decode[[]optim.Options](groups))
	return true, nil
}

// OptimizerStep updates the parameters.
func OptimizerStep(scope, optimizer int64) (ok bool, err error) {
	defer guard(&err)
	optimizerOf(optimizer).Step(handles.Scope(scope))
	return true, nil
}

// OptimizerZeroGrad forgets the gradients, or with keep set, makes them zero.
func OptimizerZeroGrad(scope, optimizer int64, keep bool) (ok bool, err error) {
	defer guard(&err)
	optimizerOf(optimizer).ZeroGrad(handles.Scope(scope), keep)
	return true, nil
}

// OptimizerState returns a parameter's index, a key and an id for each live tensor of the state.
func OptimizerState(scope, optimizer int64) (state string, err error) {
	defer guard(&err)
	entries := [][]any{}
	for _, e := range optimizerOf(optimizer).State(handles.Scope(scope)) {
		entries = append(entries, []any{e.Index, e.Key, handles.AddTensor(e.Tensor.Retain())})
	}
	return encode(entries), nil
}

// LoadOptimizer replaces each group's options, and the state.
func LoadOptimizer(scope, optimizer int64, groups, state string) (ok bool, err error) {
	defer guard(&err)
	optimizerOf(optimizer).Load(handles.Scope(scope), decode[[]optim.Options](groups), decodeNamed(state))
	return true, nil
}

func decodeStage(mesh int64, settings string) optim.Stage {
	stage := decode[optim.Stage](settings)
	stage.Mesh = meshOf(mesh)
	return stage
}

// CheckStage checks a stage's settings, on behalf of op.
func CheckStage(op string, mesh int64, settings string) (ok bool, err error) {
	defer guard(&err)
	defer fault.Name(op)
	stage := decodeStage(mesh, settings)
	stage.Check()
	return true, nil
}

// ShardOptimizer has an optimizer follow a stage.
func ShardOptimizer(scope, optimizer, mesh int64, settings string) (ok bool, err error) {
	defer guard(&err)
	optimizerOf(optimizer).Shard(handles.Scope(scope), decodeStage(mesh, settings))
	return true, nil
}

// PauseSync opens a block in which backward only accumulates, or with false, closes one.
func PauseSync(scope, optimizer int64, pause bool) (ok bool, err error) {
	defer guard(&err)
	optimizerOf(optimizer).PauseSync(handles.Scope(scope), pause)
	return true, nil
}

// WarmupCosine returns the share of the full learning rate at a step.
func WarmupCosine(step, warmupSteps, totalSteps int64, minRatio float64) (factor float64, err error) {
	defer guard(&err)
	return optim.WarmupCosine{WarmupSteps: int(warmupSteps), TotalSteps: int(totalSteps), MinRatio: minRatio}.Factor(int(step)), nil
}

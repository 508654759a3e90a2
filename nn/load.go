package nn

import (
	"fmt"
	"strings"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
)

// Named is a tensor with its key in a state dict.
type Named struct {
	Name   string
	Tensor *autograd.Tensor
}

// Load gives each target the value of the source with its name, in the target's own
// dtype and layout. It returns the names that only one side has, which with strict
// set are an error. A failed load changes nothing.
func Load(s *autograd.Scope, targets, sources []Named, strict bool) (missing, unexpected []string) {
	const op = "load_state_dict"
	defer fault.Name(op)
	missing, unexpected = namesOnlyIn(targets, sources), namesOnlyIn(sources, targets)
	if strict && len(missing)+len(unexpected) > 0 {
		fault.Raise(fault.Value, "the keys do not match: %s", mismatch(missing, unexpected))
	}
	given := byName(sources)
	for _, target := range targets {
		if source := given[target.Name]; source != nil && !source.Spec().Shape.Equal(target.Tensor.Spec().Shape) {
			fault.Raise(fault.Value, "%s must have shape %v, got %v", target.Name, target.Tensor.Spec().Shape, source.Spec().Shape)
		}
	}
	inner := withoutGrad(s, op)
	defer inner.Close()
	loaded := map[*autograd.Tensor]*dist.Value{}
	defer func() {
		for _, v := range loaded {
			v.Release()
		}
	}()
	for _, target := range targets {
		source, spec := given[target.Name], target.Tensor.Spec()
		if source == nil {
			continue
		}
		if spec.IsDist() != source.Spec().IsDist() {
			source = inner.ConvertAll(&s.Settings, op, []string{"the tensor to fill", target.Name}, []*autograd.Tensor{target.Tensor, source})[1]
		}
		v := inner.Converted(op, source, spec.On(spec.Mesh, spec.Placements.Reduced()))
		loaded[target.Tensor].Release()
		loaded[target.Tensor] = v
	}
	for t, v := range loaded {
		t.Replace(v.Retain())
	}
	return missing, unexpected
}

func byName(entries []Named) map[string]*autograd.Tensor {
	tensors := make(map[string]*autograd.Tensor, len(entries))
	for _, entry := range entries {
		tensors[entry.Name] = entry.Tensor
	}
	return tensors
}

func namesOnlyIn(these, others []Named) []string {
	names, known := []string{}, byName(others)
	for _, entry := range these {
		if _, ok := known[entry.Name]; !ok {
			names = append(names, entry.Name)
		}
	}
	return names
}

func mismatch(missing, unexpected []string) string {
	var parts []string
	if len(missing) > 0 {
		parts = append(parts, fmt.Sprintf("missing %q", missing))
	}
	if len(unexpected) > 0 {
		parts = append(parts, fmt.Sprintf("unexpected %q", unexpected))
	}
	return strings.Join(parts, "; ")
}

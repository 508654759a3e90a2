package nn

import (
	"fmt"
	"slices"
	"strings"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/materialize"
	"github.com/meshcast/meshcast/tensor"
)

const loadOp = "load_state_dict"

// Named is a tensor with its key in a state dict.
type Named struct {
	Name   string
	Tensor *autograd.Tensor
}

// Load gives each target the value of the source with its name, in the target's own
// dtype and layout. It returns the names that only one side has, which with strict
// set are an error. A tied target takes its last source, with a warning if they differ. A failed load changes nothing.
//
// A target on meta goes to the scope's default device, or the CPU, and those without a source are then materialized.
func Load(s *autograd.Scope, targets, sources []Named, strict bool) (missing, unexpected []string) {
	return LoadBeside(s, targets, nil, sources, strict)
}

// LoadBeside is Load for a module with other tensors that no state dict has.
// If it is on meta, they are materialized too.
func LoadBeside(s *autograd.Scope, targets, others, sources []Named, strict bool) (missing, unexpected []string) {
	defer fault.Name(loadOp)
	missing, unexpected = namesOnlyIn(targets, sources), namesOnlyIn(sources, targets)
	if strict && len(missing)+len(unexpected) > 0 {
		fault.Raise(fault.Value, "the keys do not match: %s", mismatch(missing, unexpected))
	}
	given := byName(sources)
	for _, target := range targets {
		if source := given[target.Name]; source != nil && !source.Spec().Shape.Equal(target.Tensor.Spec().Shape) {
			fault.Raise(fault.Value, "%s must have shape %v, got %v",
				target.Name, target.Tensor.Spec().Shape, source.Spec().Shape)
		}
	}
	inner := withoutGrad(s, loadOp)
	defer inner.Close()
	loaded := replacements{}
	defer loaded.release()
	device := func(t *autograd.Tensor) tensor.Device { return materialize.DeviceFor(s, t) }
	building, offers := false, map[*autograd.Tensor]offer{}
	for _, target := range targets {
		source := given[target.Name]
		if source == nil {
			continue
		}
		earlier, tied := offers[target.Tensor]
		latest := offer{name: target.Name, source: source}
		if tied {
			earlier.converted = inner.Wrap(loaded[target.Tensor].Retain())
		}
		v := valueFor(s, target, source, device(target.Tensor))
		building = building || v.Device() != tensor.Meta
		loaded.set(target.Tensor, v)
		if tied {
			latest.converted = inner.Wrap(v.Retain())
			warnIfUnequal(s, earlier, latest)
		}
		offers[target.Tensor] = latest
	}
	if building {
		loaded.build(inner, slices.Concat(targets, others), device)
	}
	loaded.commit()
	return missing, unexpected
}

// valueFor returns source as the target is to have it, which the caller holds. What the host
// needed on the way to a device is free again by then.
func valueFor(s *autograd.Scope, target Named, source *autograd.Tensor, device tensor.Device) *dist.Value {
	inner, spec := withoutGrad(s, loadOp), target.Tensor.Spec()
	defer inner.Close()
	if spec.IsDist() != source.Spec().IsDist() {
		tape.WorkOn(inner, source.Device())
		pair := []*autograd.Tensor{inner.Uniform(spec, 0), source}
		source = inner.ConvertAll(&s.Settings, loadOp, []string{"the tensor to fill", target.Name}, pair)[1]
	}
	spec = spec.On(spec.Mesh, spec.Placements.Reduced())
	if source.Device() == tensor.CPU && device != tensor.CPU && source.Spec().DType == spec.DType {
		// The device copies each shard, so views will do.
		return tape.MoveTo(inner, inner.MoveLike(source, spec), device).Value()
	}
	v := inner.Converted(loadOp, source, spec)
	if v.Device() == tensor.Meta && target.Tensor.Device() == tensor.Meta {
		return v
	}
	return tape.MoveTo(inner, inner.Wrap(v), device).Value()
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

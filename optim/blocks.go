package optim

import (
	"fmt"
	"slices"
	"strings"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/nn"
)

// block is parameters that stage 3 gathers together: those of one layer in a model's list of layers,
// or a run of others.
type block struct {
	index   int
	members []*member
	bytes   int
	// crumbs counts the small parameters from outside its layer.
	crumbs int
	// next is the block that the model names after this one. For a tied weight, it is an earlier one.
	next *block
}

// outline has the names of a model's parameters in order, a tied one's several times.
type outline struct{ names []string }

// listing is where a model names a parameter. It keeps no other parameter alive.
type listing struct {
	*outline
	positions []int
}

// NoteModel tells the parameters which model they are in, so that an optimizer that is given them can find its blocks.
// Each remembers the largest.
func (machinery) NoteModel(parameters []nn.Named) {
	model := &outline{make([]string, len(parameters))}
	listings := map[*autograd.Tensor][]int{}
	for i, p := range parameters {
		model.names[i] = p.Name
		listings[p.Tensor] = append(listings[p.Tensor], i)
	}
	for t, positions := range listings {
		if known := listingOf(t); known.outline == nil || len(known.names) <= len(parameters) {
			tape.SetModel(t, listing{model, positions})
		}
	}
}

func listingOf(t *autograd.Tensor) listing {
	found, _ := tape.Model(t).(listing)
	return found
}

// models returns the optimizer's parameters in each model that is known, with their names and in its order.
func (o *Optimizer) models() (all [][]nn.Named) {
	byOutline := map[*outline][]nn.Named{}
	for _, slot := range o.slots {
		listed := listingOf(slot.parameter)
		if listed.outline != nil && byOutline[listed.outline] == nil {
			byOutline[listed.outline] = make([]nn.Named, len(listed.names))
			all = append(all, byOutline[listed.outline])
		}
		for _, at := range listed.positions {
			byOutline[listed.outline][at] = nn.Named{Name: listed.names[at], Tensor: slot.parameter}
		}
	}
	for i := range all {
		all[i] = slices.DeleteFunc(all[i], func(p nn.Named) bool { return p.Tensor == nil })
	}
	return all
}

// formBlocks divides the parameters of stage 3 anew. All processes get the same, since only names and shapes decide.
func (o *Optimizer) formBlocks() {
	if o.stage == nil || o.stage.Level < 3 {
		return
	}
	d := &division{stage: o.stage, gatherings: &gatherings{}, blockOf: map[*autograd.Tensor]*block{}}
	for _, model := range o.models() {
		d.addModel(model)
	}
	for _, slot := range o.slots {
		d.add(slot.parameter, "")
	}
	o.gatherings = d.gatherings
	for _, b := range d.blocks {
		for _, m := range b.members {
			o.byTensor[m.parameter].block = b
			tape.SetGatherer(m.parameter, m)
		}
	}
}

// division is formBlocks in progress.
type division struct {
	stage      *Stage
	gatherings *gatherings
	blocks     []*block
	blockOf    map[*autograd.Tensor]*block
	// layer names the last block's layer, or is empty for a run.
	layer string
	// isClosed says that the next parameter starts a block.
	isClosed bool
}

func (d *division) addModel(parameters []nn.Named) {
	layers := make([]string, len(parameters))
	findLayers(parameters, 0, layers)
	d.isClosed = true
	for i, p := range parameters {
		if tied := d.blockOf[p.Tensor]; tied != nil && tied != d.last() {
			d.last().next = tied
		}
		d.add(p.Tensor, layers[i])
	}
}

func (d *division) last() *block { return d.blocks[len(d.blocks)-1] }

func (d *division) add(p *autograd.Tensor, layer string) {
	if d.blockOf[p] != nil {
		return
	}
	bytes := values.FirstBox(p.SeenSpec()).Bytes()
	if d.isClosed || d.blocks == nil || !d.joins(layer, bytes) {
		b := &block{index: len(d.blocks)}
		if d.blocks != nil {
			d.last().next = b
		}
		d.blocks = append(d.blocks, b)
		d.layer = layer
		d.isClosed = false
	}
	b := d.last()
	b.members = append(b.members, &member{d.gatherings, b, p})
	b.bytes += bytes
	d.blockOf[p] = b
}

// joins reports whether a parameter belongs in the last block.
func (d *division) joins(layer string, bytes int) bool {
	// What is this much smaller than the layer before it, as a final norm is, is not worth a collective.
	const crumb = 32
	switch last := d.last(); {
	case !d.stage.TensorFusion:
		return false
	case layer != "":
		return layer == d.layer
	case d.layer != "":
		return bytes*crumb <= last.bytes && d.takesCrumb()
	default:
		return float64(last.bytes+bytes) <= d.stage.bucketBytes()
	}
}

// takesCrumb counts them, so that a long run of small parameters does not end up in one layer.
func (d *division) takesCrumb() bool {
	const most = 4
	d.last().crumbs++
	return d.last().crumbs <= most
}

// element is a run of parameters that one entry of a list of modules has, as in "layers.3.".
type element struct {
	// list and prefix are where the entry's number starts, and where the rest of a name does.
	list, prefix string
	first, end   int
}

// elementsOf finds the entries of the outermost lists, past a prefix that all the names share.
func elementsOf(parameters []nn.Named, prefixBytes int) (all []element) {
	for i, p := range parameters {
		if n := len(all) - 1; n >= 0 && all[n].end == i && strings.HasPrefix(p.Name, all[n].prefix) {
			all[n].end++
			continue
		}
		at := prefixBytes
		for part := range strings.SplitAfterSeq(p.Name[prefixBytes:], ".") {
			if len(part) > 1 && strings.TrimLeft(part, "0123456789") == "." {
				all = append(all, element{p.Name[:at], p.Name[:at+len(part)], i, i + 1})
				break
			}
			at += len(part)
		}
	}
	return all
}

// repeats says of each element whether its list has another with the same names and shapes.
func repeats(parameters []nn.Named, elements []element) []bool {
	kinds, counts := make([]string, len(elements)), map[string]int{}
	for i, e := range elements {
		kind := []byte(e.list)
		for _, p := range parameters[e.first:e.end] {
			kind = fmt.Append(kind, " ", p.Name[len(e.prefix):], p.Tensor.Spec().Shape)
		}
		kinds[i] = string(kind)
		counts[kinds[i]]++
	}
	found := make([]bool, len(elements))
	for i, kind := range kinds {
		found[i] = counts[kind] > 1
	}
	return found
}

// findLayers names the layer of each parameter that has one. An entry that is one of a kind, and has layers that
// repeat inside it, only wraps those, as the middle of Sequential(embedding, encoder, head) does.
func findLayers(parameters []nn.Named, prefixBytes int, layers []string) {
	elements := elementsOf(parameters, prefixBytes)
	for i, isRepeated := range repeats(parameters, elements) {
		e := elements[i]
		inside := parameters[e.first:e.end]
		if !isRepeated && slices.Contains(repeats(inside, elementsOf(inside, len(e.prefix))), true) {
			findLayers(inside, len(e.prefix), layers[e.first:e.end])
			continue
		}
		for at := e.first; at < e.end; at++ {
			layers[at] = e.prefix
		}
	}
}

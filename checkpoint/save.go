package checkpoint

import (
	"encoding/binary"
	"encoding/json"
	"fmt"
	"maps"
	"slices"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/checkpoint/internal/index"
	"github.com/meshcast/meshcast/checkpoint/internal/region"
	"github.com/meshcast/meshcast/checkpoint/internal/safetensors"
	"github.com/meshcast/meshcast/checkpoint/internal/share"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/launch"
)

// SaveState writes a checkpoint into a folder, in place of any that is there. Every process must call it.
func SaveState(s *autograd.Scope, state State, folder string) {
	const op = "save_state_dict"
	defer fault.Name(op)
	c := s.Context(op)
	defer c.Stream.Close()
	snap := &snapshot{state: state, names: map[*autograd.Tensor]string{}}
	defer releaseValues(&snap.values)
	everyone(c, "the state to save", func() {
		requirePath(folder)
		state.check()
		snap.takeTensors(c)
		snap.root = snap.take(state.Root)
		c.Force(snap.values...)
		launch.SyncDevices(&s.Settings)
	})
	requireAgreement(c, "the state", func() []byte { return snap.describe(c) })
	for i, v := range snap.values {
		snap.values[i] = c.Reshard(v, snap.tensors[i].Spec)
		v.Release()
	}
	ranks, pieces := share.Plan(snap.tensors)

	var change replacement
	defer change.end()
	token := together(c, "the names of a checkpoint's files", func() []byte {
		if isLeader() {
			change.begin(&c.Stream, folder, ranks)
		}
		return []byte(change.token)
	})[0]
	reports := snap.write(c, folder, string(token), ranks, pieces)
	everyone(c, "a checkpoint's commit", func() {
		if isLeader() {
			change.commit(snap.index(reports))
		}
	})
}

// snapshot holds the values that a state had when the save began.
type snapshot struct {
	state   State
	root    *Node
	tensors []share.Tensor
	values  []*dist.Value
	// parameters has the name of each tensor's parameter, if it is an optimizer's.
	parameters []string
	optimized  []bool
	names      map[*autograd.Tensor]string
}

// takeTensors takes a tied tensor once. An optimizer's tensors come last, since they are named after their parameters.
func (snap *snapshot) takeTensors(c *dist.Context) {
	taken := names{}
	for _, optimized := range []bool{false, true} {
		snap.state.Root.Walk(nil, func(at index.Path, n *Node) {
			if n.Type != Tensor {
				return
			}
			t := listed(snap.state.Tensors, n)
			role := t.Optimized()
			if _, tied := snap.names[t]; tied || (role.Parameter != nil) != optimized {
				return
			}
			v, parameter := valueToSave(c, t), snap.names[role.Parameter]
			snap.names[t] = taken.claim(underParameter(at, parameter).Dotted())
			snap.values = append(snap.values, v)
			snap.parameters = append(snap.parameters, parameter)
			snap.optimized = append(snap.optimized, optimized)
			snap.tensors = append(snap.tensors, share.Tensor{
				Name: snap.names[t], Spec: withoutSums(v.Spec), Movable: role.Movable,
			})
		})
	}
}

// take returns n as the index will have it.
func (snap *snapshot) take(n *Node) *Node {
	taken := &Node{Key: n.Key, Type: n.Type, Value: n.Value, DType: n.DType}
	switch n.Type {
	case Dict:
		taken.Value = ""
	case Generator:
		taken.Value = index.FormatDraw(listed(snap.state.Generators, n).Peek())
	case Tensor:
		taken.Value = snap.names[listed(snap.state.Tensors, n)]
	}
	for _, item := range n.Items {
		taken.Items = append(taken.Items, snap.take(item))
	}
	return taken
}

// describe returns a line for each node.
// It covers the contents of dense tensors, and what distributed ones were made from.
func (snap *snapshot) describe(c *dist.Context) (text []byte) {
	details := map[string]string{}
	for i, t := range snap.tensors {
		details[t.Name] = snap.values[i].Spec.String()
		if t.Movable {
			details[t.Name] += ", balanced"
		}
		if !t.Spec.IsDist() {
			sums := make([]byte, index.SumBytes(t.Spec.Bytes()))
			all := outgoing{region.Whole(t.Spec.Shape), t.Spec.DType, []region.Part{download(c, snap.values[i], 0)}}
			emit(&c.Stream, []outgoing{all}, func(at span, data []byte) { sumBlocks(sums, at.start, data) })
			c.Stream.Close()
			details[t.Name] += " with checksum " + index.HexSum(sums)
		} else if !snap.optimized[i] {
			// Each holder of a replica writes a part of it. An optimizer's state shows in its parameter's digest.
			details[t.Name] += fmt.Sprintf(", made from data with digest %08x", uint32(snap.values[i].Digest()))
		}
	}
	snap.root.Walk(nil, func(at index.Path, n *Node) {
		text = fmt.Appendf(text, "%v = %s", at, n.Type)
		if n.Value != "" {
			text = fmt.Appendf(text, " %s", n.Spelling())
		}
		if n.Type == Tensor {
			text = fmt.Appendf(text, " (%s)", details[n.Value])
		}
		text = append(text, '\n')
	})
	return text
}

// sumBlocks records the checksums of data, which starts on a block.
func sumBlocks(sums []byte, start int, data []byte) {
	for block := range slices.Chunk(data, index.BlockBytes) {
		binary.BigEndian.PutUint32(sums[index.SumBytes(start):], index.Sum(block))
		start += len(block)
	}
}

// report is what one process has written. Chunks are by the tensor's position in the snapshot.
type report struct {
	Random string
	Files  map[string]index.File
	Chunks map[int][]index.Chunk
}

func (snap *snapshot) index(reports [][]byte) *index.Index {
	x := &index.Index{State: snap.root, Files: map[string]index.File{}, Tensors: map[string]index.Stored{}}
	chunks := map[int][]index.Chunk{}
	var draws []string
	for _, text := range reports {
		var r report
		if err := json.Unmarshal(text, &r); err != nil {
			panic(err)
		}
		draws = append(draws, r.Random)
		maps.Copy(x.Files, r.Files)
		for i, more := range r.Chunks {
			chunks[i] = append(chunks[i], more...)
		}
	}
	x.SetRandom(draws)
	for i, t := range snap.tensors {
		// The copies make empty lists, where nil would be null.
		x.Tensors[t.Name] = index.Stored{
			DType: safetensors.DTypeName(t.Spec.DType), Parameter: snap.parameters[i],
			Shape: append([]int{}, t.Spec.Shape...), Chunks: append([]index.Chunk{}, chunks[i]...),
		}
	}
	return x
}

package dist

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"hash/crc32"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/job"
	"github.com/meshcast/meshcast/tensor"
)

// origin sums up what a distributed value was made from: the dense tensors,
// scalars and ops that every process must have had alike. Processes compare
// digests only when the value enters a collective, so work that one does alone raises
// no alarm. Values have one only in a checked job, and nil stands for data that belongs to its rank.
type origin struct {
	digest uint64
	// recipe is the same sum, but takes a device's dense tensors by how they were computed. Each process compiles for
	// itself, so the same work may round differently in each. Processes must agree on one of the two.
	recipe uint64
	// parents and depth serve only to name the cause of a difference.
	parents atomic.Pointer[[]*origin]
	depth   atomic.Int32
	// call is the op that made the value, and argument the dense one that it converted, if any.
	call     job.Call
	argument string
	// writer is what last wrote a dense value, if that is known. unsummed says that nothing else is yet.
	writer   string
	unsummed bool
}

// A longer history is forgotten, so that a loop without collectives holds bounded memory.
const deepestHistory = 4096

func derive(digest uint64, call job.Call, parents []*origin) *origin {
	o, depth := &origin{digest: digest, recipe: digest, call: call}, int32(0)
	for _, parent := range parents {
		o.digest, o.recipe = mix(o.digest, parent.sum()), mix(o.recipe, parent.recipeSum())
		if parent != nil {
			depth = max(depth, parent.depth.Load()+1)
		}
	}
	if depth <= deepestHistory {
		o.parents.Store(&parents)
		o.depth.Store(depth)
	}
	return o
}

func (o *origin) sum() uint64 {
	if o == nil {
		return 0
	}
	return o.digest
}

func (o *origin) recipeSum() uint64 {
	if o == nil {
		return 0
	}
	return o.recipe
}

// result tells apart the results of one op.
func (o *origin) result(slot int) *origin {
	if o == nil || slot == 0 {
		return o
	}
	return derive(uint64(slot), o.call, []*origin{o})
}

func (o *origin) forgetParents() {
	if o != nil {
		o.parents.Store(nil)
		o.depth.Store(0)
	}
}

func (o *origin) madeFrom() []*origin {
	if o == nil {
		return nil
	}
	if parents := o.parents.Load(); parents != nil {
		return *parents
	}
	return nil
}

// inherit records that v, which is new, has the global value of another.
func (v *Value) inherit(from *Value) *Value {
	if v.absent != nil && from.absent != nil {
		v.absent.recipe, v.absent.failure = from.absent.recipe.Retain(), from.absent.failure
	}
	if v.confined = v.confined || from.confined; job.Checked && from.Spec.IsDist() {
		v.origin.Store(from.origin.Load())
	}
	return v
}

// Inherit records that v has the global value of another, apart from room to spare.
func (machinery) Inherit(v, from *Value) {
	if job.Checked && v.Spec.IsDist() {
		v.origin.Store(from.origin.Load())
	}
}

// Digests returns what processes compare of v.
func (machinery) Digests(v *Value) [2]uint64 {
	from := v.origin.Load()
	return [2]uint64{from.sum(), from.recipeSum()}
}

// RestoreDigests records that an op has taken back the writes to v since it had those digests.
func (machinery) RestoreDigests(v *Value, digests [2]uint64, op string) {
	v.origin.Store(&origin{digest: digests[0], recipe: digests[1], call: job.Call{Op: op}})
}

// Digest sums up the dense tensors, scalars and ops that a distributed value was made from.
// Every process of a job should have the same. It is 0 where processes are not checked.
func (v *Value) Digest() uint64 { return v.origin.Load().sum() }

// DerivedFrom records that v, which NewValue has just made for an op, has data
// from the sources, so that processes go on checking what those were made from.
func (v *Value) DerivedFrom(op string, sources ...*Value) {
	if !job.Checked || !v.Spec.IsDist() {
		return
	}
	parents := []*origin{v.origin.Load()}
	for _, source := range sources {
		if source.Spec.IsDist() {
			parents = append(parents, source.origin.Load())
		}
	}
	v.origin.Store(derive(job.Hash(op), job.Call{Op: op}, parents))
}

// RecordWrite records that the running op has written values of one layout in place, from sources and
// from settings that print alike in every process. The caller must not hold a tensor's lock.
func (c *Context) RecordWrite(written, sources []*Value, settings ...any) {
	if !job.Checked || !written[0].Spec.IsDist() {
		return
	}
	parents := make([]*origin, len(sources))
	for i, source := range sources {
		parents[i] = source.origin.Load()
	}
	from := derive(job.Hash(fmt.Sprint(settings...)), c.call(""), parents)
	for slot, v := range written {
		v.origin.Store(from.result(slot))
	}
}

func (r *Runner) originOf(plan *Plan) *origin {
	if !job.Checked {
		return nil
	}
	digest, call, parents := plan.digest, job.Call{Op: plan.op}, make([]*origin, 0, len(r.In))
	hasScalar := false
	for i, v := range r.In {
		if v != nil {
			parents = append(parents, v.origin.Load())
		} else if constant := r.Constants[i]; constant.Valid() {
			digest, hasScalar = mix(digest, constant.Item().Bits()), true
		}
	}
	// Finding the line is slow, so only a likely cause gets one. Under a writer's lock, it could deadlock.
	if hasScalar && !r.Writable {
		call = r.call("")
	}
	return derive(digest, call, parents)
}

// converted returns the origin of a dense value's replicas. The value keeps its checksum until it is written.
func (v *Value) converted() *origin {
	known := v.origin.Load()
	named := known
	if known == nil || known.unsummed {
		known = &origin{digest: mix(job.Hash(v.Spec.String()), checksum(v.shards[0]))}
		if named != nil {
			known.writer = named.writer
		}
		known.recipe = known.digest
		if tensors.Array(v.shards[0]) != nil {
			known.recipe = tensors.Node(&tensor.Stream{Device: v.device}, v.shards[0]).Digest
		}
		if !v.shards[0].IsBorrowed() {
			v.origin.Store(known)
		}
	}
	return &origin{
		digest: known.digest, recipe: known.recipe, call: job.Call{Op: "an op"},
		argument: "a dense argument", writer: known.writer,
	}
}

// NameWriter records what has just written a dense value, for the error if processes turn out to differ in it.
func (machinery) NameWriter(v *Value, writer string) {
	v.origin.Store(&origin{writer: writer, unsummed: true})
}

// NameConversion records where a value that Replicate has just made from a dense
// one came from, for the error if processes turn out to have converted different data.
func (v *Value) NameConversion(op, argument, file string, line int) {
	if o := v.origin.Load(); o != nil {
		o.call, o.argument = job.Call{Op: op, File: file, Line: line}, "the dense argument "+argument
	}
}

var castagnoli = sync.OnceValue(func() *crc32.Table { return crc32.MakeTable(crc32.Castagnoli) })

// peek returns d in the host's memory. It leaves the faults of other results for the next collective,
// since one may be this process's alone, and only a collective tells the others.
func peek(s *tensor.Stream, d tensor.Dense) (host tensor.Dense) {
	if tensors.Array(d) == nil {
		return d
	}
	d = tensors.ToRead(s, d)
	tensors.Array(d).SyncQuietly()
	if tensors.IsPending(d) || fault.Try(func() { host = tensors.Fetch(s, d) }) != nil {
		// The fault is d's own.
		return tensors.Download(s, d)
	}
	return host
}

// checksum depends on the elements in row-major order, and not on strides. One
// repeated element counts as just that, so that a huge constant costs nothing.
func checksum(d tensor.Dense) uint64 {
	if d.Size() == 0 {
		return 0
	}
	var s, downloaded tensor.Stream
	defer s.Close()
	defer downloaded.Close()
	d = peek(&downloaded, d)
	size := d.DType().Size()
	first := bytesOf(s.Clone(d.Region(make([]int, d.NDim()), slices.Repeat(tensor.Shape{1}, d.NDim()))))
	crc, uniform := uint32(0), true
	var add func(block tensor.Dense, axis int)
	add = func(block tensor.Dense, axis int) {
		const blockBytes = 1 << 20
		if block.IsContiguous() || block.Bytes() <= blockBytes {
			data := bytesOf(s.Contiguous(block))
			crc = crc32.Update(crc, castagnoli(), data)
			uniform = uniform && bytes.Equal(data[:size], first) && bytes.Equal(data[size:], data[:len(data)-size])
			s.Close()
			return
		}
		n := block.Shape()[axis]
		step := max(blockBytes/(block.Bytes()/n), 1)
		for start := 0; start < n; start += step {
			add(block.Slice(axis, start, min(step, n-start), 1), axis+1)
		}
	}
	for axis, stride := range d.Strides() {
		if stride != 0 && d.Shape()[axis] > 1 {
			add(d, 0)
			break
		}
	}
	if uniform {
		return job.Hash(string(first))
	}
	return uint64(crc)
}

// blame raises the error for a collective whose processes have different digests.
// Each follows its own history back to the first thing that another's lacks.
func (l *link) blame(root *origin, call *job.Call) {
	seen := map[*origin]bool{}
	var mine []byte
	for stack := []*origin{root}; len(stack) > 0; {
		o := stack[len(stack)-1]
		stack = stack[:len(stack)-1]
		if !seen[o] {
			seen[o], mine = true, binary.LittleEndian.AppendUint64(mine, o.sum())
			stack = append(stack, o.madeFrom()...)
		}
	}
	theirs := map[uint64]bool{}
	other := slices.IndexFunc(l.Digests, func(digest uint64) bool { return digest != root.sum() })
	for word := range slices.Chunk(l.AllGatherBytes(mine)[other], 8) {
		theirs[binary.LittleEndian.Uint64(word)] = true
	}
	cause := root
	for {
		parents := cause.madeFrom()
		i := slices.IndexFunc(parents, func(parent *origin) bool { return parent != nil && !theirs[parent.digest] })
		if i < 0 {
			break
		}
		cause = parents[i]
	}
	causes := l.AllGatherBytes([]byte(cause.describe()))
	fault.Raise(fault.Distributed,
		"the processes bring values that were made from different data to %v. Dense tensors, scalars and seeds "+
			"must be the same in every process; for data that differs by rank, use dist.dtensor_from_local. They first differ in:%s",
		call, job.Table(l.Processes, func(process int) string {
			return string(causes[slices.Index(l.Processes, process)])
		}))
}

func (o *origin) describe() string {
	switch {
	case o == nil:
		return "a value that was made from local shards"
	case o.writer != "":
		return fmt.Sprintf("the result of %s, which is %s of %s%s (digest %08x)",
			o.writer, o.argument, o.call.Op, o.call.At(), uint32(o.digest))
	case o.argument != "":
		return fmt.Sprintf("%s of %s%s (digest %08x)", o.argument, o.call.Op, o.call.At(), uint32(o.digest))
	default:
		return fmt.Sprintf("%s%s, or its scalars, options or seed (digest %08x)",
			o.call.Op, o.call.At(), uint32(o.digest))
	}
}

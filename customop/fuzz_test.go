package customop_test

import (
	"errors"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	mc "github.com/meshcast/meshcast"
	kit "github.com/meshcast/meshcast/internal/testkit"
)

// shapeFor gives a term's axes their lengths, which depend only on their labels.
func shapeFor(term string) []int {
	shape := []int{}
	for _, label := range strings.Replace(term, "...", ".", 1) {
		shape = append(shape, 2+int(label)%2)
	}
	return shape
}

// FuzzSignature declares an op and runs it on meta, with its inputs cut where choice says.
// It must be refused as bad input, or give the shapes that its labels spell.
func FuzzSignature(f *testing.F) {
	for _, seed := range [][3]string{
		{"bh,h->bh", "bh", ""}, {"bh,h->b", "b", "h"}, {"...h,...h->...,...h", "...", ""},
		{"ii->i", "i", ""}, {"i->ii", "i", ""}, {"i->k", "", "i"}, {"->", "", ""}, {"i->...", "", ""},
		{" a , B -> B a ", "a, B", ""}, {"...i->i", "", "..."}, {"ij->i,j", "", "ijij"},
		{"i", "", ""}, {"i...->i", "", ""}, {"i->i", ".", "é"}, {"\xff->", "\xff", ""}, {"", "i", ""},
	} {
		f.Add(seed[0], seed[1], seed[2], uint16(0))
		f.Add(seed[0], seed[1], seed[2], uint16(7))
	}
	f.Fuzz(func(t *testing.T, signature, split, summed string, choice uint16) {
		left, right, _ := strings.Cut(strings.Join(strings.Fields(signature), ""), "->")
		in, out := strings.Split(left, ","), strings.Split(right, ",")
		def := mc.CustomOpDef{Name: "fuzzed", Signature: signature, Split: split, Summed: summed}
		def.Kernel = func(in tensors) tensors { return in }
		for i := range in {
			def.Inputs = append(def.Inputs, "x"+strconv.Itoa(i))
		}
		var results tensors
		err := mc.Try(func() {
			op := mc.NewCustomOp(def)
			results = op.CallAll(onMeta(in, int(choice))...)
		})
		if err != nil {
			require.True(t, errors.Is(err, mc.ErrValue) || errors.Is(err, mc.ErrDevice), err)
			return
		}
		require.Len(t, results, len(out))
		for i, term := range out {
			if !strings.Contains(left, "...") {
				term = strings.TrimPrefix(term, "...")
			}
			require.Equal(t, shapeFor(term), append([]int{}, results[i].Shape()...))
		}
	})
}

func onMeta(terms []string, choice int) (inputs tensors) {
	for _, term := range terms {
		shape := shapeFor(term)
		x := mc.Zeros(shape, mc.OnDevice(mc.Meta))
		if axis := choice % (len(shape) + 1); axis > 0 {
			x = x.Distribute(kit.Mesh(2), mc.Shard(axis-1))
		}
		inputs, choice = append(inputs, x), choice/(len(shape)+1)
	}
	return inputs
}

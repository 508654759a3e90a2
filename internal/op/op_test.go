package op_test

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/internal/op"
	"github.com/meshcast/meshcast/internal/op/ref"
	_ "github.com/meshcast/meshcast/ops"
	"github.com/meshcast/meshcast/tensor"
)

func TestReferencesAreTheRegisteredRecords(t *testing.T) {
	assert.Same(t, autograd.Lookup("multiply"), ref.Multiply)
	assert.Same(t, autograd.Lookup("reshard"), ref.Reshard)
}

func TestOptionsThatAreLeftOutTakeTheirDefaults(t *testing.T) {
	s := autograd.Default
	x := op.Reshape(s, op.Arange(s, 6), []int{2, 3})
	assert.Equal(t, tensor.Int64, x.Spec().DType)
	assert.Equal(t, 15, s.Item("", op.Sum(s, x)).Int())
	assert.Equal(t, tensor.Shape{2, 3}, op.Sum(s, x, op.WithAxes(nil)).Spec().Shape)
	assert.Equal(t, tensor.Shape{2, 1}, op.Sum(s, x, op.WithKeepDims(true), op.WithAxis(1)).Spec().Shape)
}

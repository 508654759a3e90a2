package ops_test

import (
	"fmt"
	"math"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/random"
	"github.com/meshcast/meshcast/internal/sample"
	"github.com/meshcast/meshcast/tensor"
)

func TestEveryOpOnMeta(t *testing.T) { checkEveryOpOn(t, tensor.Meta) }

// checkEveryOpOn compares each op's samples, dense and cut, with the CPU: results, gradients and layouts.
func checkEveryOpOn(t *testing.T, device tensor.Device) {
	for _, op := range autograd.Ops() {
		t.Run(op.Name, func(t *testing.T) {
			for _, c := range sample.Cases(op) {
				for _, mesh := range []*dist.Mesh{nil, MESH} {
					requireSame(t, c, device, runOn(c, tensor.CPU, mesh), runOn(c, device, mesh))
				}
			}
		})
	}
}

//go:build xla

package ops_test

import (
	"testing"

	"github.com/meshcast/meshcast/tensor"
)

func TestEveryOpOnXLA(t *testing.T) { checkEveryOpOn(t, tensor.XLACPU) }

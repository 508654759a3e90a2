//go:build xla

package ops_test

import (
	"testing"

	"github.com/meshcast/meshcast/internal/testkit"
)

func TestEveryOpOnXLA(t *testing.T) { checkEveryOpOn(t, testkit.XLA()) }

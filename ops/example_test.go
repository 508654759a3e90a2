package ops_test

import (
	"fmt"

	"github.com/meshcast/meshcast/autograd"

	_ "github.com/meshcast/meshcast/ops"
)

// Importing the package is what makes its ops known by name.
func Example() {
	s := autograd.Default
	fmt.Println(autograd.Lookup("matmul").Go, s.Item("example", s.Op("sum", s.Op("arange", 5))))
	// Output: MatMul 10
}

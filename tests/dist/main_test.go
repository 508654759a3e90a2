// These tests of package dist use the Go API. Beside its own tests, they would have that compiled again.
package dist_test

import (
	"flag"
	"log"
	"testing"

	mc "github.com/meshcast/meshcast"
)

// TestMain fixes the seed of the property tests, unless the command line gives one.
func TestMain(m *testing.M) {
	if err := flag.Set("rapid.seed", "1"); err != nil {
		log.Fatal(err)
	}
	mc.Main(func() { mc.Exit(m.Run()) })
}

//go:build xla

package goapi

import (
	"cmp"
	"fmt"
	"math/rand/v2"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	mc "github.com/meshcast/meshcast"
	"github.com/meshcast/meshcast/internal/testkit"
)

// auditHosts is audit with each tensor in turn on the host, and the others on a device.
func (e entry) auditHosts(device mc.Device) (err error) {
	e = e.withSamples()
	defer func() {
		if r := recover(); r != nil {
			err = fmt.Errorf("%s, with its tensors on %v: %v", e.covers, e.devices, r)
		}
	}()
	dense := make(layout, len(e.samples))
	expected := e.run(dense)
	for host := range dense {
		e.devices = slices.Repeat([]mc.Device{device}, len(dense))
		e.devices[host] = mc.CPU
		got := e.run(dense)
		got.compare(expected)
		if len(dense) == 1 || e.apart {
			continue
		}
		for i, found := range got.devices {
			expect(found == e.deviceOfResult(i, device), "result %d is on %v", i, found)
		}
		expect(got.transfers != nil, "the trace has no copy")
		if first := got.transfers[0]; e.conversions != nil {
			named := strings.HasPrefix(e.conversions[host], first.Op+" ")
			expect(named && first.To == device, "the first copy is %v", first)
		}
		e.expectRefusal(dense, mc.ErrConversion, mc.PolicyError)
	}
	return nil
}

func (e entry) deviceOfResult(i int, leading mc.Device) mc.Device {
	switch {
	case e.writes:
		return e.devices[0]
	case e.follows != nil:
		return e.devices[e.follows[i]]
	}
	return leading
}

func TestXLAEachArgumentOnTheHost(t *testing.T) {
	for _, e := range slices.Concat(recordEntries(), handWritten) {
		t.Run(strings.Fields(e.covers)[0], func(t *testing.T) { require.NoError(t, e.auditHosts(testkit.XLA())) })
	}
}

func TestXLADenseAndDistributed(t *testing.T) {
	// Every layout is another program to compile, so a run takes one in this many. With 1, it takes all.
	parts, err := strconv.Atoi(cmp.Or(os.Getenv("DEVICE_AUDIT_PARTS"), "48"))
	require.NoError(t, err)
	source := rand.New(rand.NewPCG(0, 0))
	for _, e := range slices.Concat(recordEntries(), handWritten) {
		t.Run(strings.Fields(e.covers)[0], func(t *testing.T) {
			require.NoError(t, e.auditOn(testkit.XLA(), func() bool { return source.IntN(parts) == 0 }))
		})
	}
}

func TestXLAAPlantedBypassIsNamed(t *testing.T) {
	device := testkit.XLA()
	for problem, bypass := range map[string]func(x, w *mc.Tensor) *mc.Tensor{
		"result 0 is on cpu":    func(x, w *mc.Tensor) *mc.Tensor { return x.Mul(w).ToDevice(mc.CPU) },
		"no conversion error":   func(x, w *mc.Tensor) *mc.Tensor { return x.ToDevice(device).Mul(w.ToDevice(device)) },
		"the trace has no copy": func(_, _ *mc.Tensor) *mc.Tensor { return mc.Zeros([]int{7}, mc.OnDevice(device)) },
		"result 0 float64":      func(x, w *mc.Tensor) *mc.Tensor { return x.Mul(w).Add(int(w.Device())) },
		"gradient 0": func(x, w *mc.Tensor) *mc.Tensor {
			return x.Mul(w).Add(x.Sub(x.Detach()).Mul(int(w.Device())))
		},
		"tensor 1 changed layout or device": func(x, w *mc.Tensor) *mc.Tensor {
			defer mc.MoveModule(&mc.Linear{Weight: w}, x.Device())
			return x.Mul(w)
		},
	} {
		planted := entry{covers: "Planted", tensors: shapes{{7}, {7}}}
		planted.call = func(t tensors) tensors { return tensors{bypass(t[0], t[1])} }
		require.ErrorContains(t, planted.auditHosts(device), problem)
	}
}

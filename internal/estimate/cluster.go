// Package estimate says how long a call would take on a cluster, and how much memory it would need,
// from a dry run of it.
package estimate

import (
	"cmp"
	"fmt"
	"maps"
	"math"
	"slices"

	"github.com/meshcast/meshcast/internal/fault"
)

// Cluster describes devices and what joins them. Sizes are bytes, times are seconds, and all is for one device.
type Cluster struct {
	Name           string  `json:"name"`
	Nodes          int     `json:"nodes"`
	DevicesPerNode int     `json:"devices_per_node"`
	Memory         float64 `json:"memory"`
	// FLOPs is the rate of products in 16 bits, and Float32FLOPs that of wider ones, if it differs.
	FLOPs           float64 `json:"flops"`
	Float32FLOPs    float64 `json:"float32_flops"`
	MemoryBandwidth float64 `json:"memory_bandwidth"`
	// LinkBandwidth is what a device sends within its node, and NetworkBandwidth what it sends to others.
	LinkBandwidth    float64 `json:"link_bandwidth"`
	NetworkBandwidth float64 `json:"network_bandwidth"`
	// Latency is that of one step of a collective.
	Latency float64 `json:"latency"`
	// Rates has what calibration has found, by name. One that is left out costs nothing, or loses nothing.
	Rates map[string]float64 `json:"rates"`
	// Source says where the figures come from.
	Source string `json:"source"`
}

// These rates are the shares of the peaks that real work reaches.
const (
	productShare   = "product_share"
	attentionShare = "attention_share"
	memoryShare    = "memory_share"
	linkShare      = "link_share"
)

// These rates are seconds: for the host to issue an op, and for a kernel to start.
const (
	perOp     = "op"
	perKernel = "kernel"
)

// Only a measured cluster has these. Its ranks share their process's cores, and its caches matter.
const (
	ranksPerProcess = "ranks_per_process"
	threads         = "threads"
	cacheBandwidth  = "cache_bandwidth"
	perCopy         = "copy"
	// packing is seconds for each byte of a product's operands, which narrow layers and small shards feel most.
	packing = "packing"
)

var gpuRates = map[string]float64{
	productShare: 0.75, attentionShare: 0.5, memoryShare: 0.85, linkShare: 0.8, perKernel: 4e-6,
}

// The data sheets give links in both directions together, and the rates of the H100 and the H200 with sparsity.
// Each is halved here.
var presets = map[string]Cluster{
	"a100": {
		Memory: 80e9, FLOPs: 312e12, Float32FLOPs: 19.5e12, MemoryBandwidth: 2039e9,
		LinkBandwidth: 300e9, NetworkBandwidth: 25e9,
		Source: "NVIDIA A100 Tensor Core GPU data sheet (80GB SXM); DGX A100 data sheet (200 Gb/s a GPU)",
	},
	"h100": {
		Memory: 80e9, FLOPs: 989.5e12, Float32FLOPs: 67e12, MemoryBandwidth: 3350e9,
		LinkBandwidth: 450e9, NetworkBandwidth: 50e9,
		Source: "NVIDIA H100 Tensor Core GPU data sheet (SXM); DGX H100 data sheet (400 Gb/s a GPU)",
	},
	"h200": {
		Memory: 141e9, FLOPs: 989.5e12, Float32FLOPs: 67e12, MemoryBandwidth: 4800e9,
		LinkBandwidth: 450e9, NetworkBandwidth: 50e9,
		Source: "NVIDIA H200 Tensor Core GPU data sheet (SXM); DGX H200 data sheet (400 Gb/s a GPU)",
	},
}

// Preset returns nodes of eight GPUs of one kind: "a100", "h100" or "h200".
func Preset(name string, nodes int) Cluster {
	defer fault.Name("Cluster.preset")
	c, isKnown := presets[name]
	if !isKnown {
		fault.Raise(fault.Value, "name must be one of %q, got %q", slices.Sorted(maps.Keys(presets)), name)
	}
	c.Name, c.Nodes, c.DevicesPerNode, c.Latency, c.Rates = name, nodes, 8, 5e-6, maps.Clone(gpuRates)
	c.Check()
	return c
}

// Check raises an error unless the figures make sense.
func (c *Cluster) Check() {
	const mostDevices = 1 << 20
	if c.Nodes < 1 || c.DevicesPerNode < 1 || c.Nodes > mostDevices/c.DevicesPerNode {
		fault.Raise(fault.Value,
			"nodes and devices_per_node must be at least 1, and give at most %d devices, got %d and %d",
			mostDevices, c.Nodes, c.DevicesPerNode)
	}
	positive := map[string]float64{
		"memory": c.Memory, "flops": c.FLOPs, "memory_bandwidth": c.MemoryBandwidth,
		"link_bandwidth": c.LinkBandwidth, "network_bandwidth": c.NetworkBandwidth,
	}
	others := map[string]float64{"latency": c.Latency, "float32_flops": c.Float32FLOPs}
	maps.Copy(others, c.Rates)
	for _, name := range slices.Sorted(maps.Keys(positive)) {
		if n := positive[name]; !(n > 0) || math.IsInf(n, 1) {
			fault.Raise(fault.Value, "%s must be finite and above 0, got %v", name, n)
		}
	}
	for _, name := range slices.Sorted(maps.Keys(others)) {
		if n := others[name]; !(n >= 0) || math.IsInf(n, 1) {
			fault.Raise(fault.Value, "%s must be finite and at least 0, got %v", name, n)
		}
	}
}

// Devices counts those of all the nodes.
func (c *Cluster) Devices() int { return c.Nodes * c.DevicesPerNode }

// IsMeasured reports whether the cluster is this machine or job, whose processes take any number of ranks.
func (c *Cluster) IsMeasured() bool { return c.Rates[threads] > 0 }

func (c *Cluster) share(name string) float64 { return cmp.Or(c.Rates[name], 1) }

func (c *Cluster) String() string {
	if c.IsMeasured() {
		return c.Name
	}
	return fmt.Sprintf("%d x %d %s", c.Nodes, c.DevicesPerNode, cmp.Or(c.Name, "devices"))
}

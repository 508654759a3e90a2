package meshcast

import (
	"strconv"
	"strings"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/bridge"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/autoplan"
	"github.com/meshcast/meshcast/internal/estimate"
	"github.com/meshcast/meshcast/internal/fault"
)

// Cluster describes devices and what joins them, in bytes and seconds, as docs/estimates.md says. Its fields are Name, Nodes,
// DevicesPerNode, Memory, FLOPs, Float32FLOPs, MemoryBandwidth, LinkBandwidth, NetworkBandwidth, Latency, Rates and Source.
type Cluster estimate.Cluster

// ClusterPreset returns nodes of eight GPUs of one kind: "a100", "h100" or "h200".
func ClusterPreset(name string, nodes int) *Cluster {
	preset := Cluster(estimate.Preset(name, nodes))
	return &preset
}

// MeasureCluster returns this machine or job. It takes a few seconds once, and is then cached. Every process must call it.
func MeasureCluster() *Cluster { return (*Cluster)(estimate.Measure(autograd.Default, false)) }

func (c *Cluster) orMeasured() *estimate.Cluster {
	if c == nil {
		c = MeasureCluster()
	}
	return (*estimate.Cluster)(c)
}

// Estimate is what a call would cost on a cluster.
type Estimate struct {
	// FLOPs is the work of all the ranks, and PeakBytes the most that the fullest one holds.
	Seconds, FLOPs float64
	PeakBytes      int
	// Collectives are those that a trace would have.
	Collectives []Collective

	whole *estimate.Estimate
}

func outerEstimate(whole *estimate.Estimate) *Estimate {
	e := &Estimate{Seconds: whole.Seconds, FLOPs: whole.FLOPs, PeakBytes: whole.PeakBytes, whole: whole}
	for _, c := range whole.Collectives {
		exchange := dist.Collective{Kind: dist.CollectiveKind(c.Kind), MeshDim: c.MeshDim, Bytes: c.Bytes}
		colon := max(strings.LastIndex(c.Site, ":"), 0)
		site := bridge.Site{File: c.Site[:colon]}
		site.Line, _ = strconv.Atoi(strings.TrimPrefix(c.Site[colon:], ":"))
		e.Collectives = append(e.Collectives, Collective{Collective: exchange, Op: c.Op, Site: site, NoRule: c.NoRule})
	}
	return e
}

// EstimateStep says what step would cost on a cluster, or with nil, on this machine. It changes no tensor: all that
// step uses on its own goroutine are on Meta meanwhile. What it makes in the scope is held until it ends.
func EstimateStep(cluster *Cluster, step func(s *Scope)) *Estimate {
	if step == nil {
		panic(&Error{Kind: ErrType, Op: "estimate", Message: "step is nil"})
	}
	scope := NewScope()
	defer scope.Close()
	return outerEstimate(estimate.Of(autograd.Default, cluster.orMeasured(), func(*autograd.Scope) { step(scope) }))
}

// Summary returns the time and the peak, and what they are made of.
func (e *Estimate) Summary() string { return e.whole.Summary() }

// Save writes a page if the path ends in .html, and otherwise JSON.
func (e *Estimate) Save(path string) error {
	return fault.Try(func() { autoplan.Save(path, nil, e.whole) })
}

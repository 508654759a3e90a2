package estimate

import (
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"math"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/meshcast/meshcast/autograd"
	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/dry"
	"github.com/meshcast/meshcast/internal/fault"
	"github.com/meshcast/meshcast/internal/job"
	"github.com/meshcast/meshcast/internal/kernel"
	"github.com/meshcast/meshcast/internal/parallel"
	"github.com/meshcast/meshcast/internal/pool"
	"github.com/meshcast/meshcast/internal/xla"
	"github.com/meshcast/meshcast/optim"
	"github.com/meshcast/meshcast/tensor"
)

// measuredFormat names the cached files. Change it with the workloads or the prices, and old files are left unread.
const measuredFormat = 2

var measured struct {
	sync.Mutex
	key, text string
}

// Measure returns this machine or job, for the scope's default device.
// Every process must call it, and gets the first one's answer.
func Measure(s *autograd.Scope, refresh bool) *Cluster {
	defer fault.Name("Cluster.measure")
	if dry.Current() != nil {
		fault.Raise(fault.Value, "a machine cannot be measured during an estimate")
	}
	s = s.Nest()
	s.Block()
	if s.Device == tensor.Meta {
		s.Device = tensor.CPU
	}
	s.Traces, s.Recorder, s.NoGrad, s.NoFusion, s.Autocast, s.Policy = nil, nil, false, false, 0, 0
	measured.Lock()
	defer measured.Unlock()
	name := describeMachine(s.Device)
	key := fmt.Sprintf("%x.json",
		sha256.Sum256(fmt.Append(nil, measuredFormat, name, job.Here.RanksPerProcess, kernel.Float32.Name)))
	text := ""
	if !refresh {
		text = cached(key)
	}
	text = FromFirstProcess(s, "a measured cluster", text)
	if text == "" {
		text = FromFirstProcess(s, "a measured cluster", Encode(calibrate(s, name)))
		keep(key, text)
	}
	measured.key, measured.text = key, text
	return Decode[Cluster](text)
}

// FromFirstProcess returns what the first process of the job gives.
func FromFirstProcess(s *autograd.Scope, topic, text string) string {
	if job.Here.Count == 1 {
		return text
	}
	c := s.Context("")
	defer c.Stream.Close()
	if job.Here.Index > 0 {
		text = ""
	}
	return string(c.AllGatherBytes(topic, []byte(text))[0])
}

func describeMachine(device tensor.Device) string {
	processor := runtime.GOARCH
	info, _ := os.ReadFile("/proc/cpuinfo")
	first, _, _ := strings.Cut(string(info), "\n\n")
	var words []string
	for line := range strings.Lines(first) {
		key, value, _ := strings.Cut(line, ":")
		if slices.Contains([]string{"model name", "cpu family", "model"}, strings.TrimSpace(key)) {
			words = append(words, strings.TrimSpace(value))
		}
	}
	if len(words) == 3 {
		processor = fmt.Sprintf("%s (family %s, model %s)", words[2], words[0], words[1])
	}
	return fmt.Sprintf("%v on %s, %d x %d threads", device, processor, job.Here.Count, parallel.Threads())
}

func cachePath(key string) string {
	if root := xla.CacheRoot(); root != "" {
		return filepath.Join(root, "clusters", key)
	}
	return ""
}

// cached returns nothing for a file that is missing or damaged.
func cached(key string) string {
	if measured.key == key {
		return measured.text
	}
	text, _ := os.ReadFile(cachePath(key))
	var c Cluster
	if json.Unmarshal(text, &c) != nil || fault.Try(c.Check) != nil || !c.IsMeasured() {
		return ""
	}
	return string(text)
}

// keep holds on to the newest few. A cache that cannot be written costs only time.
func keep(key, text string) {
	path := cachePath(key)
	if path == "" || job.Here.Index > 0 || os.MkdirAll(filepath.Dir(path), 0o750) != nil {
		return
	}
	const mostFiles = 64
	if old, _ := filepath.Glob(filepath.Join(filepath.Dir(path), "*.json")); len(old) >= mostFiles {
		_ = os.Remove(old[0])
	}
	_ = os.WriteFile(path, []byte(text), 0o600)
}

// workload is a step that mostly depends on one rate.
type workload struct {
	rate string
	// make returns the step, whose tensors the scope holds.
	make func(s *autograd.Scope) func(s *autograd.Scope)
}

// calibrate finds each rate in turn, as the one with which the estimate of a workload is its real time.
func calibrate(s *autograd.Scope, name string) *Cluster {
	const gigabyte = 1e9
	c := &Cluster{
		Name: name, Nodes: 1, DevicesPerNode: job.Here.Count, Memory: float64(max(pool.Spare()/job.Here.Count, 1)),
		FLOPs: gigabyte, MemoryBandwidth: gigabyte, LinkBandwidth: math.MaxInt,
		NetworkBandwidth: gigabyte, Source: "measured",
		Rates: map[string]float64{
			threads: float64(parallel.Threads()), ranksPerProcess: float64(min(job.Here.RanksPerProcess, 1<<20)),
		},
	}
	var trials []*trial
	optimizer := optim.New(optim.AdamW)
	defer optimizer.Release()
	for _, w := range workloads(optimizer) {
		held := s.Inner("")
		defer held.Close()
		t := &trial{rate: w.rate, step: w.make(held)}
		t.log = tape.DryRun(s, func(s *autograd.Scope, _ *dry.Log) { t.run(s) })
		trials = append(trials, t)
	}
	// A burst of other work then spoils one round of each, and not all of one.
	const rounds = 15
	for range rounds {
		for _, t := range trials {
			t.time(s)
		}
	}
	// The workloads overlap, so later passes settle the first rates.
	for range 5 {
		for _, t := range trials {
			t.fit(c)
		}
	}
	c.FLOPs, c.NetworkBandwidth = 1/max(c.Rates[product], 1e-18), c.LinkBandwidth
	if job.Here.Count == 1 {
		c.LinkBandwidth, c.NetworkBandwidth = c.MemoryBandwidth, c.MemoryBandwidth
	}
	return c
}

type trial struct {
	rate  string
	step  func(s *autograd.Scope)
	log   *dry.Log
	times []float64
}

func (t *trial) run(s *autograd.Scope) {
	inner := s.Inner("")
	defer inner.Close()
	t.step(inner)
	inner.Sync()
}

// time repeats the step a number of times that is the same in every process.
func (t *trial) time(s *autograd.Scope) {
	repeats := 1
	if t.rate == perOp || t.rate == perKernel || t.rate == perCopy || t.rate == latency || t.rate == cacheBandwidth {
		repeats = 20
	}
	if t.times == nil || repeats > 1 {
		t.run(s)
	}
	if job.Here.Count > 1 {
		var c dist.Context
		c.Barrier()
	}
	start := time.Now()
	for range repeats {
		t.run(s)
	}
	t.times = append(t.times, time.Since(start).Seconds()/float64(repeats))
}

// fit uses the line through two estimates, since the time is linear in a cost.
func (t *trial) fit(c *Cluster) {
	wanted := slices.Sorted(slices.Values(t.times))[len(t.times)/2]
	with := func(cost float64) float64 {
		c.setCost(t.rate, cost)
		return Simulate(t.log, c, false).Seconds
	}
	const low, high = 1e-15, 1e-6
	least := with(low)
	if slope := (with(high) - least) / (high - low); slope > 0 {
		// A workload that the other rates explain still costs something.
		c.setCost(t.rate, max(wanted-least, wanted/50)/slope)
	} else {
		c.setCost(t.rate, low)
	}
}

// These are fields of a cluster, and not among its rates.
const (
	memoryBandwidth = "memory_bandwidth"
	linkBandwidth   = "link_bandwidth"
	latency         = "latency"
)

// setCost takes seconds for each unit, also for a bandwidth.
func (c *Cluster) setCost(rate string, cost float64) {
	switch rate {
	case memoryBandwidth:
		c.MemoryBandwidth = 1 / cost
	case linkBandwidth:
		c.LinkBandwidth = 1 / cost
	case cacheBandwidth:
		c.Rates[rate] = 1 / cost
	case latency:
		c.Latency = cost
	default:
		c.Rates[rate] = cost
	}
}

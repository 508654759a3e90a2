package estimate

import (
	"cmp"
	"math"
	"strings"
	"sync"

	"github.com/meshcast/meshcast/dist"
	"github.com/meshcast/meshcast/internal/dry"
)

// A class of kernels runs at one rate. The first three count FLOPs, and the others elements.
const (
	product     = "product"
	attention   = "attention"
	convolution = "convolution"
	lookup      = "lookup"
	plain       = "plain"
)

// classes has words of the ops' names. The first that matches counts.
var classes = [][2]string{
	{attention, "attend attention"},
	{convolution, "convol"},
	{product, "linear matmul contract head_sums block_product fused_feed expert_products"},
	{lookup, "embedding take gather getitem"},
	{"update", "update_weights"},
	{"checksum", "checksum"},
	{"draw", "drop rand bernoulli"},
	{"loss", "class_sums softmax logsumexp"},
	{"norm", "norm"},
	{"window", "window pool"},
	{"curve", "gelu silu exp log tanh sigmoid erf sin cos pow"},
}

var knownClasses sync.Map

func classOf(op string) string {
	if class, isKnown := knownClasses.Load(op); isKnown {
		return class.(string)
	}
	for _, class := range classes {
		for word := range strings.FieldsSeq(class[1]) {
			if strings.Contains(op, word) {
				knownClasses.Store(op, class[0])
				return class[0]
			}
		}
	}
	return plain
}

func countsFLOPs(class string) bool {
	return class == product || class == attention || class == convolution
}

// copies counts the different shards that the first process holds. Replicas share one, and its kernel.
func (c *Cluster) copies(spread dry.Spread) float64 {
	count, left := 1, int(c.Rates[ranksPerProcess])
	for dim := len(spread.Shape) - 1; dim >= 0 && left > 1; dim-- {
		here := min(spread.Shape[dim], left)
		if left /= here; spread.Cut&(1<<dim) != 0 {
			count *= here
		}
	}
	return float64(count)
}

// streaming returns the time to read and write some bytes.
func (c *Cluster) streaming(bytes float64) float64 {
	slow := 1 / (c.MemoryBandwidth * c.share(memoryShare))
	if !c.IsMeasured() {
		return bytes * slow
	}
	const cached, uncached = 2 << 20, 32 << 20
	fast := 1 / cmp.Or(c.Rates[cacheBandwidth], c.MemoryBandwidth)
	missed := min(max(math.Log(bytes/cached)/math.Log(uncached/cached), 0), 1)
	return bytes * (fast + (slow-fast)*missed)
}

// arithmetic returns the time of a kernel on one shard, apart from its traffic.
func (c *Cluster) arithmetic(k *dry.Kernel) float64 {
	class, flops := classOf(k.Op), k.FLOPs*k.Share
	if c.IsMeasured() {
		seconds := float64(k.Elements) * c.Rates[class]
		if countsFLOPs(class) {
			seconds = flops*c.Rates[class]*max(float64(k.Width)/4, 1) + traffic(k)*c.Rates[packing]
		}
		if k.Small {
			return seconds * c.Rates[threads]
		}
		// Each thread takes whole shards, so some are idle in the last round.
		if rounds := c.copies(k.Spread) / c.Rates[threads]; rounds > 1 {
			return seconds * math.Ceil(rounds) / rounds
		}
		return seconds
	}
	peak := c.FLOPs
	if k.Width > 2 || !countsFLOPs(class) {
		peak = cmp.Or(c.Float32FLOPs, peak)
	}
	if class == attention {
		return flops / (peak * c.share(attentionShare))
	}
	return flops / (peak * c.share(productShare))
}

// pass returns the time of some kernels that run as one, with so much traffic on each shard.
func (c *Cluster) pass(spread dry.Spread, arithmetic, bytes float64) float64 {
	copies := c.copies(spread)
	if c.IsMeasured() {
		// A core does not compute while it packs operands or waits for memory.
		return copies*(c.Rates[perKernel]+arithmetic) + c.streaming(copies*bytes)
	}
	return c.Rates[perKernel] + max(arithmetic, c.streaming(bytes))
}

// traffic returns the bytes of a kernel that runs alone. One that picks rows reads no more than it writes.
func traffic(k *dry.Kernel) float64 {
	written, read := 0, 0
	for _, out := range k.Writes {
		written += out.Bytes
	}
	for _, in := range k.Reads {
		if classOf(k.Op) == lookup {
			in.Bytes = min(in.Bytes, written)
		}
		read += in.Bytes
	}
	return float64(read + written)
}

// KernelSeconds returns the time of a kernel that runs alone.
func (c *Cluster) KernelSeconds(k *dry.Kernel) float64 {
	if k.Reads == nil && k.Writes == nil {
		return 0
	}
	return c.pass(k.Spread, c.arithmetic(k), traffic(k))
}

// StreamSeconds returns the time to read and write some bytes on each rank of a spread.
func (c *Cluster) StreamSeconds(spread dry.Spread, bytes float64) float64 {
	return c.pass(spread, 0, bytes)
}

// SendSeconds returns the time for which some bytes are on the links between two ranks.
func (c *Cluster) SendSeconds(from, to, bytes int) float64 {
	bandwidth := c.LinkBandwidth
	if c.IsMeasured() {
		if c.laneOf(1+from) == c.laneOf(1+to) {
			return 0
		}
	} else if from/c.DevicesPerNode != to/c.DevicesPerNode {
		bandwidth = c.NetworkBandwidth
	}
	return c.Latency + float64(bytes)/(bandwidth*c.share(linkShare))
}

// CollectiveSeconds prices a collective as a ring, whose steps a tree makes few.
func (c *Cluster) CollectiveSeconds(x *dry.Collective) float64 {
	// A node's members of the group each send through their own port.
	members := min(max(c.DevicesPerNode/x.Stride, 1), x.Ranks)
	ranks, seconds := x.Ranks, 0.0
	if c.IsMeasured() {
		from, to := c.copies(x.From), c.copies(x.To)
		seconds = c.Rates[perCopy]*(from+to) + c.streaming(from*float64(x.Reads)+to*float64(x.Writes))
		together := min(max(int(c.Rates[ranksPerProcess])/x.Stride, 1), x.Ranks)
		ranks = (ranks + together - 1) / together
		members = ranks
	}
	if x.Kind == string(dist.SendRecv) && x.From.Stage > 0 && x.To.Stage > 0 && x.From.Stage != x.To.Stage {
		return seconds + c.SendSeconds(x.From.Stage-1, x.To.Stage-1, x.Bytes)
	}
	if ranks == 1 {
		return seconds
	}
	n, m := float64(ranks), float64(members)
	link, network := c.LinkBandwidth*c.share(linkShare), c.NetworkBandwidth*c.share(linkShare)
	bytes, steps, bandwidth := float64(x.Bytes)*(n-1)/n, math.Ceil(math.Log2(n)), link
	if members < ranks {
		if bandwidth = network * m; members > 1 {
			bandwidth = min(bandwidth, link)
		}
	}
	switch dist.CollectiveKind(x.Kind) {
	case dist.AllReduce:
		bytes, steps = 2*bytes, 2*steps
	case dist.AllToAll:
		inside, outside := float64(x.Bytes)*(m-1)/n/link, float64(x.Bytes)*(n-m)/n/network
		return seconds + steps*c.Latency + max(inside, outside)
	case dist.SendRecv, dist.Broadcast:
		if bytes, steps, bandwidth = float64(x.Bytes), 1, link; c.Nodes > 1 && (x.MeshDim == "" || members < ranks) {
			bandwidth = network
		}
	}
	return seconds + steps*c.Latency + bytes/bandwidth
}

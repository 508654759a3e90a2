package job

import (
	"encoding/binary"
	"slices"
	"time"

	"github.com/meshcast/meshcast/internal/mpi"
)

// Buffers travel in chunks of this many bytes. That keeps counts within a C int,
// and tells a slow transfer from a stalled one.
const chunkBytes = 2 << 20

// A flight is a chunk on its way to or from a process, or one of the library's collectives.
type flight struct {
	*mpi.Request
	process int
}

const wholeGroup = -1

// Send starts to send data. The receiver must ask for the same lengths in the same order.
func (s *Step) Send(to int, data []byte) {
	for chunk := range slices.Chunk(data, chunkBytes) {
		s.flights = append(s.flights, flight{world.Send(chunk, to, dataTag), to})
	}
}

// Receive starts to fill data.
func (s *Step) Receive(from int, data []byte) {
	for chunk := range slices.Chunk(data, chunkBytes) {
		s.flights = append(s.flights, flight{world.Receive(chunk, from, dataTag), from})
	}
}

// Wait returns when everything that was started has ended.
func (s *Step) Wait() {
	for w := s.newWait(); len(s.flights) > 0; {
		if s.flights[0].Done() {
			s.flights, w.since, w.asked = s.flights[1:], time.Now(), time.Time{}
			continue
		}
		w.missing = w.missing[:0]
		if s.flights[0].process != wholeGroup {
			w.missing = append(w.missing, s.flights[0].process)
		}
		w.idle()
	}
}

// native starts one of the library's collectives.
// Making a communicator blocks, which is safe now that all members are here.
func (s *Step) native(start func(*mpi.Comm) *mpi.Request) {
	if s.comm == nil {
		s.comm = world.Sub(s.Processes)
	}
	s.flights = append(s.flights, flight{start(s.comm), wholeGroup})
}

// Broadcast copies root's data to every member.
func (s *Step) Broadcast(root int, data []byte) {
	switch {
	case s.Native():
		for chunk := range slices.Chunk(data, chunkBytes) {
			s.native(func(c *mpi.Comm) *mpi.Request { return c.Broadcast(chunk, slices.Index(s.Processes, root)) })
			s.Wait()
		}
	case root != Here.Index:
		s.Receive(root, data)
	default:
		s.sendToOthers(data)
	}
	s.Wait()
}

func (s *Step) sendToOthers(data []byte) {
	for _, process := range s.Processes {
		if process != Here.Index {
			s.Send(process, data)
		}
	}
}

// AllGather fills data, which has a stretch of the given size for each member, and this process's already.
func (s *Step) AllGather(data []byte, sizes []int) {
	if s.Native() && len(data) <= mpi.MaxBytes {
		s.native(func(c *mpi.Comm) *mpi.Request { return c.AllGather(data, sizes) })
	} else {
		for i, stretch := range cut(data, sizes) {
			if process := s.Processes[i]; process == Here.Index {
				s.sendToOthers(stretch)
			} else {
				s.Receive(process, stretch)
			}
		}
	}
	s.Wait()
}

func cut(data []byte, sizes []int) (stretches [][]byte) {
	for _, size := range sizes {
		stretches = append(stretches, data[:size:size])
		data = data[size:]
	}
	return stretches
}

// AllGatherBytes returns each member's bytes, which may differ in length.
func (s *Step) AllGatherBytes(mine []byte) [][]byte {
	me, lengths := slices.Index(s.Processes, Here.Index), make([]byte, 8*len(s.Processes))
	binary.LittleEndian.PutUint64(lengths[8*me:], uint64(len(mine)))
	s.AllGather(lengths, slices.Repeat([]int{8}, len(s.Processes)))
	sizes, total := make([]int, len(s.Processes)), 0
	for i := range sizes {
		sizes[i] = int(binary.LittleEndian.Uint64(lengths[8*i:]))
		total += sizes[i]
	}
	data := make([]byte, total)
	all := cut(data, sizes)
	copy(all[me], mine)
	s.AllGather(data, sizes)
	return all
}

// AllReduce has the library sum in over the members, into out.
func (s *Step) AllReduce(out, in []byte, t mpi.Type) {
	for start := 0; start < len(in); start += chunkBytes {
		stop := min(start+chunkBytes, len(in))
		s.native(func(c *mpi.Comm) *mpi.Request { return c.AllReduce(out[start:stop], in[start:stop], t) })
		s.Wait()
	}
}

// ReduceScatter has the library sum in, of at most mpi.MaxBytes, and give each member its stretch of the sum.
func (s *Step) ReduceScatter(out, in []byte, sizes []int, t mpi.Type) {
	s.native(func(c *mpi.Comm) *mpi.Request { return c.ReduceScatter(out, in, sizes, t) })
	s.Wait()
}

// Message is data for a process, or room for data from it.
type Message struct {
	Process int
	Data    []byte
}

// AllToAll delivers messages. Between two processes they match in order. Every
// member passes the same bound on the bytes that any of them sends or receives.
func (s *Step) AllToAll(sends, receives []Message, bound int) {
	// The library's call needs one buffer each way, and only short messages are worth copying.
	if s.Native() && bound <= chunkBytes {
		sends, in, inSizes := s.lineUp(sends)
		receives, out, outSizes := s.lineUp(receives)
		rest := in
		for _, m := range sends {
			rest = rest[copy(rest, m.Data):]
		}
		s.native(func(c *mpi.Comm) *mpi.Request { return c.AllToAll(out, in, outSizes, inSizes) })
		s.Wait()
		for _, m := range receives {
			out = out[copy(m.Data, out):]
		}
		return
	}
	for _, m := range receives {
		s.Receive(m.Process, m.Data)
	}
	for _, m := range sends {
		s.Send(m.Process, m.Data)
	}
	s.Wait()
}

// lineUp sorts messages by process, and returns room for them all and each member's share of it.
func (s *Step) lineUp(messages []Message) (sorted []Message, room []byte, sizes []int) {
	sizes, total := make([]int, len(s.Processes)), 0
	for _, m := range messages {
		sizes[slices.Index(s.Processes, m.Process)] += len(m.Data)
		total += len(m.Data)
	}
	sorted = slices.SortedStableFunc(slices.Values(messages), func(a, b Message) int { return a.Process - b.Process })
	return sorted, make([]byte, total), sizes
}

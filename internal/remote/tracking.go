package remote

import (
	"encoding/binary"
	"slices"
	"time"

	"gpuplex/internal/abi"
	"gpuplex/internal/cuda"
	"gpuplex/internal/lane"
	"gpuplex/internal/report"
	"gpuplex/internal/window"
	"gpuplex/internal/wire"
)

// Host memory that kernels touch in place is tracked. Each side keeps a shadow of it and sends the
// other what differs: the client before it gives the GPU work, and the worker before it reveals
// completion. That takes time in proportion to its size, so only memory that a kernel can reach is tracked.

// mentionLimit is the largest region that is tracked on the least sign that a kernel has its address.
// Tracking a batch of images by mistake would slow every launch.
const mentionLimit = 64 << 10

// mention says where an address has turned up.
type mention uint8

const (
	asArgument  mention = iota
	inStructure         // that is an argument. Its padding often holds the stale start of a buffer for copies.
	inMemory            // that a kernel can read. Other data there can look like an address, but hardly like the first of a region.
)

// leadsTo reports whether a kernel is likely to use a region, given one of its addresses.
func (m mention) leadsTo(r *region, address uint64) bool {
	return m == asArgument || r.likelyUsed() || m == inMemory && (address == r.mirror || !r.copied)
}

func (r *region) likelyUsed() bool {
	return r.Size <= mentionLimit || r.viewed || r.flags&cuda.CU_MEMHOSTALLOC_DEVICEMAP != 0
}

// notice tracks the regions that data has addresses in, and reports whether it passed over any.
func (c *caller) notice(data []byte, where mention) (ignored bool) {
	for m := &c.memory; len(data) >= 8; data = data[8:] {
		var a *allocation
		word := binary.LittleEndian.Uint64(data)
		if word-m.mentionable.Address < m.mentionable.Size {
			a = m.index.Find(word)
		} else if where != inMemory {
			a = m.registeredArgument(word)
		}
		switch {
		case a == nil || a.region == nil:
		case where.leadsTo(a.region, word):
			c.track(a.region)
		default:
			ignored = ignored || !a.region.shared && a.region.shadow == nil
		}
	}
	return ignored
}

// noticeArgument is notice for one argument of a kernel.
func (c *caller) noticeArgument(data []byte) {
	where := inStructure
	if len(data) == 8 {
		where = asArgument
	}
	if c.notice(data, where) {
		report.Once("a structure given to a kernel may point into pinned memory that is not kept in step with the server; " +
			"if the kernel uses that memory, allocate or register it as mapped")
	}
}

// noticeStored is notice for memory that a kernel can read, of which there may be gigabytes.
func (c *caller) noticeStored(data []byte) {
	window.Search(data, c.memory.mentionable, func(word []byte) { c.notice(word, inMemory) })
}

// noticeUpload is notice for an upload. A large one is worth reading only if it starts as a table of pointers
// does, or for memory that the program has said is mapped.
func (c *caller) noticeUpload(address uint64, box wire.Box) {
	m, size := &c.memory, box.Bytes()
	if m.untracked > 0 && (size <= lane.Small || m.untrackedMapped > 0 || m.hasAddress(abi.Bytes(address, min(box.Width, window.Page)))) {
		for offset, n := range box.Runs(size) {
			c.noticeStored(abi.Bytes(address+offset, n))
		}
	}
}

func (m *memory) hasAddress(data []byte) bool {
	for ; len(data) >= 8; data = data[8:] {
		if word := binary.LittleEndian.Uint64(data); window.OfAddress(word) >= 0 && m.index.Find(word) != nil {
			return true
		}
	}
	return false
}

// follow has the client track a region that the worker takes to be all zeros.
func (m *memory) follow(r *region) {
	r.shadow, m.tracked = make([]byte, r.Size), append(m.tracked, r)
	m.shadowed.Add(r.mirrorRange(), r)
}

// startTracking has both sides track a region that the worker has yet to be told the contents of.
func (c *caller) startTracking(r *region) {
	c.memory.follow(r)
	c.begin(wire.OpTrack, urgent)
	wire.Put(&c.out, new(r.mirrorRange()))
	c.post()
}

// count keeps the numbers of regions that are neither tracked nor shared.
func (c *caller) count(r *region, change int) {
	if c.memory.untracked += change; r.flags&cuda.CU_MEMHOSTALLOC_DEVICEMAP != 0 {
		c.memory.untrackedMapped += change
	}
}

func (c *caller) track(r *region) {
	if r.shared || r.shadow != nil {
		return
	}
	c.count(r, -1)
	c.startTracking(r)
	copy(r.shadow, abi.Bytes(r.Address, r.Size))

	// The worker gets all of it, but for what a download is about to replace.
	from := r.Address
	for _, busy := range append(c.transfers.runsInto(r.Range), wire.Range{Address: r.End()}) {
		for ; from < busy.Address; from = min(from+lane.Chunk, busy.Address) {
			c.begin(wire.OpPatch, urgent)
			c.out.U64(r.inWorker(from))
			c.out.Bytes(r.shadow[from-r.Address : min(from+lane.Chunk, busy.Address)-r.Address])
			c.out.Bytes(nil)
			c.post()
		}
		from = max(from, busy.End())
	}
	c.noticeIn(r, 0, len(r.shadow))
}

// noticeIn looks for addresses in part of a tracked region, since a kernel can follow them.
func (c *caller) noticeIn(r *region, at, n int) {
	if c.memory.untracked > 0 {
		start := max(int((r.Address+uint64(at))&^7-r.Address), int(-r.Address&7))
		c.noticeStored(r.shadow[min(start, len(r.shadow)):min(at+n+7, len(r.shadow))])
	}
}

// flushTracked sends what the program has written to tracked memory.
func (c *caller) flushTracked() {
	for _, r := range c.memory.tracked {
		c.patch = c.patch[:0]
		wire.PutChanges(&c.patch, r.mirror, abi.Bytes(r.Address, r.Size), r.shadow, func(at, n int) {
			c.memory.contention.programWrote(r, wire.Range{Address: r.mirror + uint64(at), Size: uint64(n)})
			if c.noticeIn(r, at, n); len(c.patch) > lane.Chunk {
				c.postPatch()
			}
		})
		if len(c.patch) > 0 {
			c.postPatch()
		}
	}
}

func (c *caller) postPatch() {
	c.begin(wire.OpPatch, urgent)
	c.out.Raw(c.patch)
	c.post()
	c.patch = c.patch[:0]
}

// untrack stops the client's looking at a region.
func (c *caller) untrack(r *region) {
	c.memory.tracked = slices.DeleteFunc(c.memory.tracked, func(other *region) bool { return other == r })
	if c.memory.shadowed.Find(r.mirror) == r {
		c.memory.shadowed.Remove(r.mirror)
	}
}

// applyPatch stores what kernels have written to tracked memory.
func (d *Driver) applyPatch(patch []byte) error {
	changes := wire.Decode(patch)
	for changes.Len() > 0 {
		change := wire.GetChange(&changes)
		r := d.memory.shadowed.Overlapping(change.Range)
		if r == nil {
			continue // it has been freed
		}
		memory := abi.Bytes(r.Address, r.Size)
		clash := change.Clashes(r.mirrorRange(), memory, r.shadow)
		if d.memory.contention.gpuWrote(r, change.Range, clash); clash {
			report.Once("the program and the GPU have written the same bytes of managed or mapped memory at once, and the program's are lost; " +
				"a served GPU needs a synchronise between the two")
		}
		change.Store(r.mirrorRange(), memory, r.shadow)
	}
	return changes.Err()
}

// hostWait is a point at which a stream may be waiting for the program.
type hostWait struct {
	stream *stream
	time   uint64
}

// waitsForHost notes that the work just given to a stream may wait for the program.
func (c *caller) waitsForHost(s *stream) {
	x := &c.transfers
	c.graphsWaitForHost = c.graphsWaitForHost || s.capture != nil
	x.hostWaits = append(slices.DeleteFunc(x.hostWaits, func(w hostWait) bool { return w.stream == s }), hostWait{s, s.last})
	if len(c.memory.tracked) > 0 && !x.flushing {
		x.flushing = true
		go c.flushWhileWaiting()
	}
}

func (d *Driver) anyStreamWaitsForHost() bool {
	x := &d.transfers
	x.hostWaits = slices.DeleteFunc(x.hostWaits, func(w hostWait) bool { return w.stream.finished(w.time) })
	return len(x.hostWaits) > 0 || x.callbacks > 0
}

// flushWhileWaiting lets a program release a stream by a plain write, with no call after it.
func (d *Driver) flushWhileWaiting() {
	t := &cuda.Thread{}
	for pause, going := time.Millisecond, true; going; pause = min(pause+pause/8, 50*time.Millisecond) {
		time.Sleep(pause)
		c := d.enter(t)
		c.flushTracked()
		going = c.status == success && c.anyStreamWaitsForHost()
		c.transfers.flushing = going
		c.leave()
	}
}

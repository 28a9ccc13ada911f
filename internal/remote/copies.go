package remote

import (
	"cmp"

	"gpuplex/internal/abi"
	"gpuplex/internal/cuda"
	"gpuplex/internal/lane"
	"gpuplex/internal/wire"
)

// end is one end of a copy.
type end struct {
	wire.Range
	onHost bool
	region *region // if it is pinned
	// known is false for device memory that the client cannot vouch for.
	known bool
	// visible marks memory that counts as the device's, but that the program can read.
	visible bool
}

// What a call says of an address that the client does not know.
const (
	saidHost    = cuda.CU_MEMORYTYPE_HOST
	saidDevice  = cuda.CU_MEMORYTYPE_DEVICE
	saidNothing = cuda.CU_MEMORYTYPE_UNIFIED
)

// classify finds out what kind of memory r is.
func (c *caller) classify(r wire.Range, said cuda.Memorytype) (end, cuda.Result) {
	a := c.memory.index.Find(r.Address)
	switch {
	case r.Address == 0 || r.End() < r.Address:
		return end{}, invalidValue
	case a == nil && (said == saidDevice || c.addresses.Overlaps(r)):
		return end{Range: r}, success
	case a == nil:
		return end{Range: r, onHost: true, known: true}, success
	case !c.memory.covers(a, r):
		return end{}, invalidValue
	case a.pinned():
		r.Address += a.region.Address - a.Address
		a.region.copied = true
		return end{Range: r, onHost: true, region: a.region, known: true}, success
	}
	return end{Range: r, known: true, visible: c.memory.visible(a)}, success
}

// visible reports whether the program may be able to touch a range that starts in a.
func (m *memory) visible(a *allocation) bool {
	return a.region != nil || a.onHost() || a.kind == mappedMemory && m.views > 0
}

// checked makes a call wait if the driver might refuse one of its ends.
func (p place) checked(to, from end) place {
	if !to.known || !from.known {
		p.why = unchecked
	}
	return p
}

// copying runs a copy whose ends have been classified. A synchronous one keeps the rules that CUDA
// gives for each pair of memories.
func (c *caller) copying(at place, to, from end, synchronous bool, run func(place) cuda.Result) cuda.Result {
	pageable := to.onHost && to.region == nil || from.onHost && from.region == nil
	if len(c.devices) > 1 {
		c.openForCopy(at.ctx, to, from)
	}
	if work, _ := at.stream.pending(); to.onHost && from.onHost || synchronous && pageable && from.onHost && work {
		if r := c.synchronize(at); r != success {
			return r
		}
	}
	c.flushTracked()
	if r := run(at.checked(to, from)); r != success {
		return r
	}
	if to.visible { // even an upload then has an effect that a synchronise must bring back
		c.enqueued(at.stream)
	}
	if synchronous && (to.region != nil || from.onHost && !to.onHost || to.visible || from.visible) {
		return c.synchronize(at)
	}
	return success
}

func (d *Driver) copy(t *cuda.Thread, dst uint64, dstSaid cuda.Memorytype, src uint64, srcSaid cuda.Memorytype, size uint64, id cuda.Stream, synchronous bool) cuda.Result {
	return d.inStream(t, id, func(c *caller, at place) cuda.Result {
		if size == 0 {
			return success
		}
		to, toResult := c.classify(wire.Range{Address: dst, Size: size}, dstSaid)
		from, fromResult := c.classify(wire.Range{Address: src, Size: size}, srcSaid)
		if r := cmp.Or(toResult, fromResult); r != success {
			return r
		}
		if at.stream.capture != nil && !synchronous && needsHost(to, from) {
			return c.captureCopy(at, boxEnd{end: to, Box: wire.Line(size)}, boxEnd{end: from, Box: wire.Line(size)})
		}
		return c.copying(at, to, from, synchronous, func(at place) cuda.Result {
			switch {
			case to.onHost && from.onHost:
				c.unlocked(func() { copy(abi.Bytes(to.Address, size), abi.Bytes(from.Address, size)) })
				return success
			case from.onHost:
				return c.upload(at, dst, from)
			case to.onHost:
				return c.download(at, to, src)
			}
			defer c.enqueued(at.stream)
			return c.via(at).MemcpyDtoDAsync(t, cuda.Deviceptr(dst), cuda.Deviceptr(src), size, at.stream.id)
		})
	})
}

const (
	// inlineLimit is the most pageable memory that travels with the calls.
	inlineLimit = 256 << 10
	// pinnedPiece is the unit in which a large pinned copy overlaps the link with the GPU's own copying.
	pinnedPiece = 8 << 20
)

func (c *caller) upload(at place, dst uint64, from end) cuda.Result {
	r := from.region
	c.noticeUpload(from.Address, wire.Line(from.Size))
	switch {
	case r == nil && from.Size > inlineLimit:
		return c.uploadStaged(at, dst, from.Range)
	// The driver takes a small pageable source without waiting for the stream, so this stays asynchronous.
	case r == nil || from.Size <= lane.Small && c.mirrored(at, r) && !c.mayChange(from.Range):
		return c.write(at, dst, from.Range)
	}
	defer c.enqueued(at.stream)
	piece := from.Size
	if c.mirrored(at, r) && !c.mayChange(from.Range) {
		piece = pinnedPiece
	}
	for offset, n := range wire.Line(from.Size).Runs(piece) {
		if result := c.supply(at, r, from.Address+offset, wire.Line(n)); result != success {
			return result
		}
		if result := c.copyPinned(at, wire.Copy{Device: dst + offset, Host: r.inWorker(from.Address + offset), Size: n}); result != success {
			return result
		}
	}
	return success
}

// write sends an upload's bytes along with it.
func (c *caller) write(at place, dst uint64, from wire.Range) cuda.Result {
	c.begin(wire.OpWrite, at)
	c.out.U64(dst)
	c.out.Raw(abi.Bytes(from.Address, from.Size))
	defer c.uploaded(at.stream)
	return c.submit()
}

func (c *caller) copyPinned(at place, request wire.Copy) cuda.Result {
	c.begin(wire.OpCopy, at)
	wire.Put(&c.out, &request)
	return c.submit()
}

// mirrored reports whether a copy must itself move bytes between a region and its mirror. A captured
// copy cannot, since it runs at each launch of its graph, so its region is tracked instead.
func (c *caller) mirrored(at place, r *region) bool {
	if at.stream.capture != nil {
		c.track(r)
	}
	return !r.shared && r.shadow == nil
}

// mayChange reports whether something that a stream waits for could still write to host memory.
func (c *caller) mayChange(source wire.Range) bool {
	return c.anyStreamWaitsForHost() || c.transfers.downloadingInto(source)
}

// supply sees to it that a box of pinned memory is in its mirror when the stream gets here. CUDA
// reads the source only then, so the client reads it now only if nothing can change it.
func (c *caller) supply(at place, r *region, address uint64, box wire.Box) cuda.Result {
	if !c.mirrored(at, r) {
		return success
	}
	d, id := c.Driver, c.next()
	extent, _ := box.Extent()
	if !c.mayChange(wire.Range{Address: address, Size: extent}) {
		d.put(id, address, r.inWorker(address), box, nil)
		return c.gate(at, id, nil)
	}
	return c.gate(at, id, func(result cuda.Result) {
		if result == success {
			d.put(id, address, r.inWorker(address), box, nil)
		}
	})
}

// fetch has a box of a mirror sent to its region when the stream gets here.
func (c *caller) fetch(at place, r *region, address uint64, box wire.Box) cuda.Result {
	if !c.mirrored(at, r) {
		return success
	}
	extent, _ := box.Extent()
	return c.ship(at, r.inWorker(address), box, download{Range: wire.Range{Address: address, Size: extent}, region: r})
}

const readingBack = "it reads back to pageable memory"

func (c *caller) download(at place, to end, src uint64) cuda.Result {
	r := to.region
	switch {
	case r == nil && to.Size > inlineLimit:
		return c.downloadStaged(at, to.Range, src)
	case r == nil:
		now := c.next()
		c.begin(wire.OpRead, at.revealing(readingBack))
		wire.Put(&c.out, &wire.Range{Address: src, Size: to.Size})
		results, result := c.send()
		if result == success {
			copy(abi.Bytes(to.Address, to.Size), results.Rest())
			at.stream.reach(now)
		}
		return c.reveal(result)
	}
	defer c.enqueued(at.stream)
	piece := to.Size
	if c.mirrored(at, r) {
		piece = pinnedPiece
	}
	for offset, n := range wire.Line(to.Size).Runs(piece) {
		if result := c.copyPinned(at, wire.Copy{Device: src + offset, Host: r.inWorker(to.Address + offset), Size: n, Download: 1}); result != success {
			return result
		}
		if result := c.fetch(at, r, to.Address+offset, wire.Line(n)); result != success {
			return result
		}
	}
	return success
}

func (d *Driver) Memcpy(t *cuda.Thread, dst, src cuda.Deviceptr, size uint64) cuda.Result {
	return d.copy(t, uint64(dst), saidNothing, uint64(src), saidNothing, size, 0, true)
}

func (d *Driver) MemcpyAsync(t *cuda.Thread, dst, src cuda.Deviceptr, size uint64, id cuda.Stream) cuda.Result {
	return d.copy(t, uint64(dst), saidNothing, uint64(src), saidNothing, size, id, false)
}

func (d *Driver) MemcpyHtoD(t *cuda.Thread, dst cuda.Deviceptr, src abi.Pointer, size uint64) cuda.Result {
	return d.copy(t, uint64(dst), saidDevice, uint64(src), saidHost, size, 0, true)
}

func (d *Driver) MemcpyHtoDAsync(t *cuda.Thread, dst cuda.Deviceptr, src abi.Pointer, size uint64, id cuda.Stream) cuda.Result {
	return d.copy(t, uint64(dst), saidDevice, uint64(src), saidHost, size, id, false)
}

func (d *Driver) MemcpyDtoH(t *cuda.Thread, dst abi.Pointer, src cuda.Deviceptr, size uint64) cuda.Result {
	return d.copy(t, uint64(dst), saidHost, uint64(src), saidDevice, size, 0, true)
}

func (d *Driver) MemcpyDtoHAsync(t *cuda.Thread, dst abi.Pointer, src cuda.Deviceptr, size uint64, id cuda.Stream) cuda.Result {
	return d.copy(t, uint64(dst), saidHost, uint64(src), saidDevice, size, id, false)
}

func (d *Driver) MemcpyDtoD(t *cuda.Thread, dst, src cuda.Deviceptr, size uint64) cuda.Result {
	return d.copy(t, uint64(dst), saidDevice, uint64(src), saidDevice, size, 0, true)
}

func (d *Driver) MemcpyDtoDAsync(t *cuda.Thread, dst, src cuda.Deviceptr, size uint64, id cuda.Stream) cuda.Result {
	return d.copy(t, uint64(dst), saidDevice, uint64(src), saidDevice, size, id, false)
}

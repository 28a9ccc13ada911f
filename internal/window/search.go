package window

import (
	"encoding/binary"
	"runtime"
	"slices"
	"sync"

	"gpuplex/internal/wire"
)

const (
	wordSize = 8
	// searchShare is the least that is worth waking another thread for.
	searchShare = 1 << 20
	// maxSearchers is about as many as the memory can feed.
	maxSearchers = 8
)

// Search calls found, in order and on this goroutine, with each word of data that is an address in r.
// Words are counted from the start of data. It is quick where there are few.
func Search(data []byte, r wire.Range, found func(word []byte)) {
	searchers := min(len(data)/searchShare, runtime.NumCPU(), maxSearchers)
	if searchers < 2 {
		search(data, r, found)
		return
	}
	for _, part := range skipInParallel(data, r, searchers) {
		search(part, r, found)
	}
}

func search(data []byte, r wire.Range, found func(word []byte)) {
	for data = skip(data, r); len(data) >= wordSize; data = skip(data[wordSize:], r) {
		found(data[:wordSize])
	}
}

// skipInParallel cuts data into at most count parts, and skips to the first address of each.
func skipInParallel(data []byte, r wire.Range, count int) [][]byte {
	parts := slices.Collect(slices.Chunk(data, int(RoundUp(uint64(len(data)/count+1), Page))))
	var all sync.WaitGroup
	for i := range parts {
		all.Go(func() { parts[i] = skip(parts[i], r) })
	}
	all.Wait()
	return parts
}

// skip returns data from its first word that is in r, or what is left after the last whole word.
func skip(data []byte, r wire.Range) []byte {
	offset := func(word []byte) uint64 { return binary.LittleEndian.Uint64(word) - r.Address }
	for ; len(data) > 8*wordSize; data = data[8*wordSize:] {
		low := min(offset(data), offset(data[8:]), offset(data[16:]), offset(data[24:]))
		high := min(offset(data[32:]), offset(data[40:]), offset(data[48:]), offset(data[56:]))
		if min(low, high) < r.Size {
			break
		}
	}
	for len(data) >= wordSize && offset(data) >= r.Size {
		data = data[wordSize:]
	}
	return data
}

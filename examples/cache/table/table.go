// Package table is a cache that lies in one piece of memory, so that others can read it with gets alone.
//
// The memory starts with an index, and the rest is a log of records, each a key and its value. The
// log wraps, which evicts the oldest. A reader fetches a bucket of the index and then a record. The
// writer never waits for readers, so either may be torn; the entry's checksum shows that, and the reader tries again.
package table

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"hash/crc64"
	"slices"
	"sync"
)

// An entry is the key's hash and the record's offset in 64 bits each, then the record's size and
// its checksum in 32. A record starts with the length of its key, in 16 bits. An empty entry has no size.
const (
	entrySize  = 24
	bucketSize = 5 * entrySize
	indexShare = 16 // the index takes one part in so many
)

// ErrMiss says that the cache does not hold a key.
var ErrMiss = errors.New("not in the cache")

var (
	le         = binary.LittleEndian
	hashes     = crc64.MakeTable(crc64.ECMA)
	castagnoli = crc32.MakeTable(crc32.Castagnoli)
)

type entry []byte

func (e entry) hash() uint64   { return le.Uint64(e) }
func (e entry) offset() uint64 { return le.Uint64(e[8:]) }
func (e entry) size() uint64   { return uint64(le.Uint32(e[16:])) }
func (e entry) sum() uint32    { return le.Uint32(e[20:]) }

// locate returns a key's hash, and the offset of its bucket in a table of that size.
func locate(key []byte, size int) (hash uint64, bucket int) {
	hash = crc64.Checksum(key, hashes)
	return hash, int(hash%uint64(size/indexShare/bucketSize)) * bucketSize
}

// find returns the entry of a bucket that has the hash, or nil.
func find(bucket []byte, hash uint64) entry {
	for at := 0; at < bucketSize; at += entrySize {
		if e := entry(bucket[at : at+entrySize]); e.size() > 0 && e.hash() == hash {
			return e
		}
	}
	return nil
}

// valueOf returns the value of a whole record, if that is of the key.
func valueOf(record, key []byte) ([]byte, error) {
	if int(le.Uint16(record)) != len(key) || !bytes.HasPrefix(record[2:], key) {
		return nil, ErrMiss
	}
	return record[2+len(key):], nil
}

// Store is the owner's side. It is safe from any goroutine.
type Store struct {
	mu   sync.RWMutex
	mem  []byte
	head int      // where the next record goes
	log  []record // oldest first
}

type record struct {
	offset int
	entry  entry // which may since have gone to another
}

// NewStore takes zeroed memory of at least 4 KiB.
func NewStore(mem []byte) *Store { return &Store{mem: mem, head: len(mem) / indexShare} }

// Set stores a value, and evicts what it must.
func (s *Store) Set(key, value []byte) error {
	size, start := 2+len(key)+len(value), len(s.mem)/indexShare
	if limit := min(len(s.mem)-start, 1<<30); len(key) >= 1<<16 || size > limit {
		return fmt.Errorf("a key of %d bytes and a value of %d; the limits are 65,535, and %d for both", len(key), len(value), limit-2)
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.head+size > len(s.mem) {
		s.evict(len(s.mem))
		s.head = start
	}
	s.evict(s.head + size)
	written := s.mem[s.head:][:size]
	le.PutUint16(written, uint16(len(key)))
	copy(written[2+copy(written[2:], key):], value)

	hash, at := locate(key, len(s.mem))
	e := s.place(s.mem[at:][:bucketSize], hash)
	le.PutUint64(e, hash)
	le.PutUint64(e[8:], uint64(s.head))
	le.PutUint32(e[16:], uint32(size))
	le.PutUint32(e[20:], crc32.Checksum(written, castagnoli))
	s.log, s.head = append(s.log, record{s.head, e}), s.head+size
	return nil
}

// evict drops the records that start from the head up to end.
func (s *Store) evict(end int) {
	for ; len(s.log) > 0 && s.log[0].offset >= s.head && s.log[0].offset < end; s.log = s.log[1:] {
		if r := s.log[0]; r.entry.offset() == uint64(r.offset) {
			clear(r.entry)
		}
	}
}

// place returns the key's own entry, or else an empty one, or else that of the oldest record.
func (s *Store) place(bucket []byte, hash uint64) entry {
	if e := find(bucket, hash); e != nil {
		return e
	}
	age := func(e entry) int { return (s.head - int(e.offset()) + len(s.mem)) % len(s.mem) }
	oldest := entry(bucket[:entrySize])
	for e := range slices.Chunk(entry(bucket), entrySize) {
		if e.size() == 0 {
			return e
		} else if age(e) > age(oldest) {
			oldest = e
		}
	}
	return oldest
}

// Get returns a copy of a value, for the owner's own use.
func (s *Store) Get(key []byte) ([]byte, error) {
	s.mu.RLock()
	defer s.mu.RUnlock()
	hash, at := locate(key, len(s.mem))
	e := find(s.mem[at:], hash)
	if e == nil {
		return nil, ErrMiss
	}
	value, err := valueOf(s.mem[e.offset():][:e.size()], key)
	return bytes.Clone(value), err
}

// Memory is a Store's memory from afar. A dma.Remote is one.
type Memory interface {
	Size() int
	Get(ctx context.Context, offset int, buf []byte) error
}

// Reader is one goroutine's way to read a Store.
type Reader struct {
	Memory Memory
	Torn   int // reads that had to be done again

	bucket [bucketSize]byte
	record []byte
}

// Get returns a value, which is good until the next call. One torn read in 2^32 passes the checksum.
func (r *Reader) Get(ctx context.Context, key []byte) ([]byte, error) {
	size := r.Memory.Size()
	hash, at := locate(key, size)
	for ; ; r.Torn++ {
		if err := r.Memory.Get(ctx, at, r.bucket[:]); err != nil {
			return nil, err
		}
		e := find(r.bucket[:], hash)
		if e == nil {
			return nil, ErrMiss
		}
		if e.size() < 2 || e.offset() > uint64(size) || e.offset()+e.size() > uint64(size) {
			continue
		}
		r.record = slices.Grow(r.record[:0], int(e.size()))[:e.size()]
		if err := r.Memory.Get(ctx, int(e.offset()), r.record); err != nil {
			return nil, err
		}
		if crc32.Checksum(r.record, castagnoli) == e.sum() {
			return valueOf(r.record, key)
		}
	}
}

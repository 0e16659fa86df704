package main

import (
	"errors"
	"math/bits"
	"sync/atomic"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The statuses of a completion, which a program sees as vendor_err.
const (
	success         = 0
	flushed         = 1
	unsupportedOp   = 3
	badHandle       = 4
	badLocalKey     = 5
	tooLong         = 6
	badRemoteKey    = 7
	badQueuePair    = 9
	notReady        = 10
	receiveTooShort = 11
	badResponse     = 12
	peerStopped     = 13
	unknownPeer     = 14
	neverReached    = 15
)

// completion is an entry of a completion queue.
type completion struct {
	id, qp           uint16
	status, op       uint8
	received, hasImm bool
	length, imm      uint32
	handle, sourceQP uint16
	source           [16]byte // if no handle leads there
}

const noHandle = 0xffff

type completionQueue struct {
	users
	device          *device
	number          uint16
	rings, doorbell shared
	depth, entry    int
	written         [2]int // to each ring
	withSources     bool

	channel  *pipe
	event    []byte
	armed    bool
	reported uint32
	told     int       // how many had been written at the last event
	waiting  time.Time // since when the program has left one untaken
}

func word(b []byte) *atomic.Uint32 { return (*atomic.Uint32)(unsafe.Pointer(&b[0])) }

func createChannel(c *command) error {
	_, fd, err := c.newPipe(nil)
	return errors.Join(err, c.out(coreOut, fd))
}

func createCQ(c *command) (err error) {
	var asked struct {
		Event         [8]byte
		Depth, Vector uint32
		Channel       int32
	}
	var driver struct {
		_, Entry uint32
		Rings    uint16
		Flags    uint8
	}
	c.request(&asked)
	c.in(driverIn, 0, &driver)
	const withSources = 2
	q := &completionQueue{device: c.device, depth: int(asked.Depth), entry: int(driver.Entry), event: asked.Event[:], withSources: driver.Flags&withSources != 0}
	for _, p := range c.pipes {
		if asked.Channel >= 0 && p.id == idOf(c.path(int(asked.Channel))) {
			q.channel = p
		}
	}
	if bits.OnesCount32(asked.Depth) != 1 || q.depth > maxCompletions || q.entry != 16 && q.entry != 32 || int(driver.Rings) != c.subQueues() || asked.Channel >= 0 && q.channel == nil {
		return unix.EINVAL
	}
	if q.number, err = c.device.cqs.add(q, maxCQs); err != nil {
		return err
	}
	var hasDoorbell uint32
	if q.rings = c.share(otherZone, q.depth*q.entry*c.subQueues()); q.channel != nil {
		q.doorbell, hasDoorbell = c.share(otherZone, 4), 1
	}
	return errors.Join(c.answer([2]uint32{c.add(q), asked.Depth}),
		c.out(driverOut, uint64(hasDoorbell), q.rings.key, uint64(len(q.rings.bytes)), uint64(q.number), q.doorbell.key))
}

// destroy leaves in reported how many events the program has read, which it must acknowledge.
func (q *completionQueue) destroy() {
	if q.device.cqs[q.number] = nil; q.channel != nil {
		q.reported -= q.channel.purge(q.event)
	}
	q.rings.free()
	q.doorbell.free()
}

// push writes the word with the phase last.
func (q *completionQueue) push(ring int, c completion) {
	n := q.written[ring]
	if q.written[ring]++; q.channel != nil && q.depth < 1<<15 && q.untaken() > len(q.rings.bytes)/q.entry {
		fatal("a completion queue of %d entries has overflowed", q.depth)
	}
	e := q.rings.bytes[(ring*q.depth+n%q.depth)*q.entry:][:q.entry]
	flags := uint32(1-n/q.depth%2) | 1<<1 | uint32(c.op)<<4
	clear(e[4:])
	if le.PutUint16(e[4:], c.qp); c.received {
		flags += 1 << 1
		le.PutUint16(e[6:], uint16(c.length))
		le.PutUint16(e[8:], c.handle)
		le.PutUint16(e[10:], c.sourceQP)
		le.PutUint32(e[12:], c.imm)
		if q.entry > 16 && c.op == opWrite {
			le.PutUint16(e[16:], uint16(c.length>>16))
		} else if q.withSources && c.handle == noHandle {
			copy(e[16:], c.source[:])
		}
	}
	if c.hasImm {
		flags |= 1 << 3
	}
	word(e).Store(uint32(c.id) | uint32(c.status)<<16 | flags<<24)
}

// untaken reads the doorbell, whose low half counts what the program has polled.
func (q *completionQueue) untaken() int {
	return int(uint16(q.written[0]+q.written[1]) - uint16(word(q.doorbell.bytes).Load()))
}

// notify sends an event if the queue is armed and has a completion. A device sees each write to a doorbell,
// and the model only the last, so a poll that finds something can hide the arming before it.
func (q *completionQueue) notify(now time.Time, lenient bool) {
	const arm = 1 << 31
	if q.channel == nil {
		return
	}
	doorbell, written := word(q.doorbell.bytes), q.written[0]+q.written[1]
	if doorbell.Load()&arm != 0 {
		doorbell.And(arm - 1)
		q.armed = true
	}
	if q.untaken() == 0 {
		q.waiting = now
	} else if q.armed || lenient && q.told != written && now.Sub(q.waiting) > 50*time.Millisecond {
		if q.armed, q.told, q.waiting = false, written, now; q.channel.send(q.event) {
			q.reported++
		}
	}
}

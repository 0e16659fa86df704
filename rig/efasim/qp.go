package main

import (
	"bytes"
	"errors"
	"math/bits"

	"golang.org/x/sys/unix"
)

// The sizes of the rings' entries.
const sendEntry, recvEntry = 64, 16

// The states of a queue pair.
const (
	stateReset, stateInit, stateRTR, stateRTS = 0, 1, 2, 3
	stateError                                = 6
)

// The attributes that EFA lets a program set.
const (
	setState, setCurrentState, setNotify = 1 << 0, 1 << 1, 1 << 2
	setPKey, setPort, setQKey            = 1 << 4, 1 << 5, 1 << 6
	setRetries, setPSN                   = 1 << 11, 1 << 16
)

const retryForever = 7

// ring is a queue that the program fills. Its doorbell counts the entries so far, in 16 bits.
type ring struct {
	entries, doorbell shared
	size, depth       int
	taken             uint16
	cq                *completionQueue
	cqRing            int
}

// next returns a copy of the oldest entry, or nil.
func (r *ring) next() []byte {
	if uint16(word(r.doorbell.bytes).Load()) == r.taken {
		return nil
	}
	r.taken++
	return bytes.Clone(r.entries.bytes[int(r.taken-1)%r.depth*r.size:][:r.size])
}

type queuePair struct {
	users
	model          *model
	domain         *domain
	number         uint16
	send, recv     ring
	capacity       [5]uint32 // the depths, segments and inline bytes that were asked for
	qkey           uint32
	state, retries uint8
	gone           bool
}

func createQP(c *command) (err error) {
	var asked struct {
		_                         uint64
		Domain, SendCQ, RecvCQ, _ uint32
		Capacity                  [5]uint32
		_, Type                   uint8
	}
	var driver struct {
		_, RecvBytes, SendBytes, Type uint32
		Flags                         uint16
	}
	c.request(&asked)
	c.in(driverIn, 0, &driver)
	q := &queuePair{model: c.model, capacity: asked.Capacity, retries: retryForever}
	q.send = ring{size: sendEntry, depth: int(driver.SendBytes / sendEntry)}
	q.recv = ring{size: recvEntry, depth: int(driver.RecvBytes / recvEntry), cqRing: c.subQueues() - 1}
	var errs [3]error
	q.domain, errs[0] = find[*domain](c.context, asked.Domain)
	q.send.cq, errs[1] = find[*completionQueue](c.context, asked.SendCQ)
	q.recv.cq, errs[2] = find[*completionQueue](c.context, asked.RecvCQ)
	const driverType = 0xff
	if asked.Type != driverType || driver.Type != 0 || driver.Flags != 0 || driver.SendBytes != asked.Capacity[0]*sendEntry {
		return unix.EOPNOTSUPP // it is not plain SRD
	}
	for i, limit := range [...]uint32{maxSendDepth, maxRecvDepth, sendSegments, recvSegments, maxInline} {
		if asked.Capacity[i] > limit || errors.Join(errs[:]...) != nil || bits.OnesCount(uint(q.send.depth)) != 1 || bits.OnesCount(uint(q.recv.depth)) > 1 {
			return unix.EINVAL
		}
	}
	if q.number, err = c.device.qps.add(q, maxQPs); err != nil {
		return err
	}
	q.domain.users++
	for zone, r := range [...]*ring{otherZone: &q.recv, sendDoorbellZone: &q.send} {
		r.entries, r.doorbell = c.share(otherZone, r.size*r.depth), c.share(zone, 4)
		r.cq.users++
	}
	return errors.Join(
		c.answer(struct {
			Handle, Number uint32
			Capacity       [5]uint32
			_              uint32
		}{Handle: c.add(q), Number: uint32(q.number), Capacity: asked.Capacity}),
		c.out(driverOut, [4]uint32{}, q.recv.entries.key, uint64(len(q.recv.entries.bytes)), q.recv.doorbell.key, q.send.doorbell.key, q.send.entries.key,
			uint16(q.send.cqRing), uint16(q.recv.cqRing)))
}

func (q *queuePair) destroy() {
	for _, r := range q.model.flying {
		if r.from == q && q.model.lateFlush {
			q.complete(completion{id: r.id, op: r.op, status: flushed})
		}
	}
	q.gone, q.domain.device.qps[q.number] = true, nil
	q.domain.users--
	for _, r := range [...]*ring{&q.send, &q.recv} {
		r.entries.free()
		r.doorbell.free()
		r.cq.users--
	}
}

// transitions gives the attributes that each change of state needs, and those that it may have.
var transitions = map[[2]uint8][2]uint32{
	{stateReset, stateReset}: {},
	{stateReset, stateInit}:  {setPKey | setPort | setQKey, 0},
	{stateInit, stateInit}:   {0, setPKey | setPort | setQKey},
	{stateInit, stateRTR}:    {0, setPKey | setQKey},
	{stateRTR, stateRTS}:     {setPSN, setCurrentState | setQKey | setRetries},
	{stateRTS, stateRTS}:     {0, setCurrentState | setQKey},
	{stateInit, stateError}:  {}, {stateRTR, stateError}: {}, {stateRTS, stateError}: {}, {stateError, stateError}: {},
}

func modifyQP(c *command) error {
	var asked struct {
		_                  [64]byte
		Handle, Mask, QKey uint32
		_                  [4]uint32
		PKey, _            uint16
		State              uint8
		_                  [7]uint8
		Port, _, _         uint8
		Retries            uint8
	}
	c.in(coreIn, 0, &asked)
	q, err := find[*queuePair](c.context, asked.Handle)
	if err != nil {
		return err
	}
	if asked.Mask&setState == 0 {
		asked.State = q.state
	}
	rule, known := transitions[[2]uint8{q.state, asked.State}]
	switch mask := asked.Mask &^ setState; {
	case mask&^(setCurrentState|setNotify|setPKey|setPort|setQKey|setPSN|setRetries) != 0, mask&setRetries != 0 && c.generation == sendOnly:
		return unix.EOPNOTSUPP
	case !known, mask&rule[0] != rule[0], mask&^(rule[0]|rule[1]) != 0:
		return unix.EINVAL
	case mask&setPort != 0 && asked.Port != 1, mask&setPKey != 0 && asked.PKey != 0:
		return unix.EOPNOTSUPP
	}
	if q.state = asked.State; asked.Mask&setQKey != 0 {
		q.qkey = asked.QKey
	}
	if asked.Mask&setRetries != 0 {
		q.retries = asked.Retries
	}
	return c.out(coreOut)
}

func queryQP(c *command) error {
	var handle uint32
	c.request(&handle)
	q, err := find[*queuePair](c.context, handle)
	if err != nil {
		return err
	}
	return c.out(coreOut, [64]byte{}, q.capacity, q.qkey, [5]uint32{}, [12]uint8{q.state, q.state, 8: 1, 11: q.retries})
}

// nextReceive takes the oldest receive, and reports whether there was one.
func (q *queuePair) nextReceive() (id uint16, segments []segment, ok bool) {
	for e := q.recv.next(); e != nil; e = q.recv.next() {
		const last = 1 << 31
		control := le.Uint32(e[12:])
		if segments = append(segments, segment{uint32(le.Uint16(e[10:])), control % remoteKey, le.Uint64(e)}); control&last != 0 {
			return le.Uint16(e[8:]), segments, true
		}
	}
	return 0, nil, false
}

func (q *queuePair) complete(c completion) {
	r := &q.send
	if c.qp = q.number; c.received {
		r = &q.recv
	}
	r.cq.push(r.cqRing, c)
}

package afxdp

import (
	"sync"
	"time"

	"github.com/doorbell/doorbell/internal/fifo"
	"github.com/doorbell/doorbell/internal/roce"
	"github.com/doorbell/doorbell/internal/xsk"
)

const (
	// A connection sends turnPackets before the next has its turn, and one step sends stepPackets.
	turnPackets = 32
	stepPackets = 64

	// backlogSteps is how many steps of a full receive ring the timers wait out. The
	// acknowledgement that one waits for may be in there.
	backlogSteps = 32

	// retrySend is how soon a sleeping engine offers frames again to a kernel that had no room.
	retrySend = 100 * time.Microsecond
	retryDown = 250 * time.Millisecond // or to an interface that is down
)

// engine owns an interface's queues, and sorts packets by queue pair. It has no goroutine: whichever
// port is polled runs it for all. A port that is not armed is soon polled, which package soft
// sees to, so a packet or a timer needs to wake only one of those that are.
type engine struct {
	users int // under the lock of engines
	nic   *xsk.NIC
	mtu   int // the largest that its sockets take
	born  time.Time
	timer *time.Timer
	take  func([]byte)
	tap   tap

	mu      sync.Mutex // it guards the sockets, and all ports and connections too
	now     roce.Time  // or 0 if this step has not needed it
	packet  roce.Packet
	checker roce.Checker
	byQP    map[uint32]*conn
	lastQP  uint16
	ended   fifo.Queue[uint32] // connections that are kept to answer their peers

	ready   fifo.List[*conn] // those that may have a packet to send
	timed   fifo.List[*conn] // those with a deadline
	due     roce.Time        // none is earlier
	backlog int
	stuck   bool // the kernel has yet to take some frames

	looped  fifo.Queue[[]byte] // frames to this same address
	spare   [][]byte
	asleep  fifo.List[*port] // the armed ports
	sleeper *port            // the last to arm, and so the likeliest to be wanted
}

func (e *engine) clock() roce.Time {
	if e.now == 0 {
		e.now = time.Since(e.born)
	}
	return e.now
}

// step serves what has come, runs the timers, and sends.
func (e *engine) step() {
	e.now = 0
	if e.nic.Receive(e.take) == xsk.Batch {
		e.backlog++
	} else {
		e.backlog = 0
	}
	for e.looped.Len() > 0 {
		frame := e.looped.Pop()
		e.serve(frame)
		e.spare = append(e.spare, frame)
	}
	if e.due != roce.Never && e.backlog%backlogSteps == 0 && e.clock() >= e.due {
		e.expire()
	}
	e.transmit()
}

func (e *engine) arrive(frame []byte) {
	e.tap.copy(frame, false)
	e.serve(frame)
}

// serve drops in silence what is damaged or has no connection, as a NIC does.
func (e *engine) serve(frame []byte) {
	source, err := e.checker.Unwrap(frame, &e.packet)
	if c := e.byQP[e.packet.QP]; err == nil && c != nil && c.qp != nil && source == c.peer.GID {
		c.qp.Receive(e.clock(), &e.packet)
		e.stir(c)
	}
}

// stir follows a call that may have given c a packet to send, or a deadline.
func (e *engine) stir(c *conn) {
	if !c.ready.Listed() {
		e.ready.Push(&c.ready)
	}
	if c.port != nil {
		c.port.worked = true
	}
}

// expire runs the timers that are due, and finds the next.
func (e *engine) expire() {
	e.due = roce.Never
	for place := e.timed.Front(); place != nil; {
		c := place.Value
		place = place.Next()
		if deadline := c.qp.Deadline(); deadline > e.clock() && deadline != roce.Never {
			e.due = min(e.due, deadline)
		} else if c.timed.Remove(); deadline != roce.Never {
			c.qp.Expire(e.clock())
			e.stir(c)
		}
	}
}

// transmit gives the connections their turns.
func (e *engine) transmit() {
	if e.ready.Front() == nil && !e.stuck {
		return
	}
	e.stuck = false
	for budget := stepPackets; budget > 0 && e.ready.Front() != nil && !e.stuck; {
		c, sent := e.ready.Front().Value, 0
		for sent < turnPackets && e.send(c) {
			sent++
		}
		if c.ready.Remove(); sent == turnPackets || e.stuck {
			e.ready.Push(&c.ready)
		}
		if budget -= sent; sent > 0 && c.port != nil {
			c.port.worked = true
		}
		if deadline := c.qp.Deadline(); deadline != roce.Never {
			if e.due = min(e.due, deadline); !c.timed.Listed() {
				e.timed.Push(&c.timed)
			}
		}
	}
	// All leave by the first queue: one lock covers the engine, so more would add only system calls.
	e.stuck = !e.nic.Sockets[0].Flush() || e.stuck
}

// send reports whether c had a packet, and there was room for it.
func (e *engine) send(c *conn) bool {
	var frame []byte
	if c.local {
		if len(e.spare) == 0 {
			e.spare = append(e.spare, make([]byte, roce.FrameSize(e.mtu)))
		}
		frame = e.spare[len(e.spare)-1]
	} else if frame = e.nic.Sockets[0].Frame(); frame == nil {
		e.stuck = true
		return false
	}
	if !c.qp.Next(e.clock(), &e.packet) {
		return false
	}
	frame = frame[:c.framer.Wrap(frame[:cap(frame)], &e.packet)]
	if e.packet.Payload = nil; c.local {
		e.spare = e.spare[:len(e.spare)-1]
		e.looped.Push(frame)
	} else {
		e.tap.copy(frame, true)
		e.nic.Sockets[0].Send(len(frame))
	}
	return true
}

// arm has the next packet or deadline wake a port. It reports false if there is work now.
func (e *engine) arm() bool {
	e.now = 0
	if e.expire(); e.looped.Len() > 0 || e.ready.Front() != nil && !e.stuck || !e.nic.Arm() {
		return false
	}
	due := e.due
	if e.stuck && e.nic.Sockets[0].Down {
		due = min(due, e.clock()+retryDown)
	} else if e.stuck {
		due = min(due, e.clock()+retrySend)
	}
	if due == roce.Never {
		e.timer.Stop()
	} else {
		e.timer.Reset(due - e.clock())
	}
	return true
}

// ring is called for a packet or a deadline, from any goroutine.
func (e *engine) ring() {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.wakeOne()
}

func (e *engine) wakeOne() {
	if e.sleeper != nil && e.sleeper.asleep.Listed() {
		e.sleeper.wake()
	} else if e.sleeper == nil && e.asleep.Front() != nil {
		e.asleep.Front().Value.wake()
	} // or else the sleeper is awake, and will arm again
}

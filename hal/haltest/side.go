package haltest

import (
	"bytes"
	"cmp"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"runtime"
	"testing"
	"time"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/spin"
	"github.com/doorbell/doorbell/internal/testproc"
)

// conn is not zero, so that a port which forgets to name it is noticed.
const conn hal.Conn = 3

// settle is how long a test waits for something that must not happen.
const settle = 30 * time.Millisecond

// patience is how long a test waits for something that must. DOORBELL_TEST_PATIENCE shortens it.
var patience = cmp.Or(parsePatience(), testproc.Deadline)

func parsePatience() time.Duration {
	d, _ := time.ParseDuration(os.Getenv("DOORBELL_TEST_PATIENCE")) // zero if it is not set
	return d
}

// side is one end of a test. It keeps account of every completion.
type side struct {
	t     *testing.T
	rule  string
	id    int
	alone bool              // it runs on the test's own goroutine
	wire  net.Conn          // to the other side, apart from the device
	peer  *testproc.Process // on side 0, if side 1 is another process

	name   string
	device hal.Device
	limits hal.Limits
	port   hal.Port
	bell   hal.Bell
	undo   []func()

	cookie   uint64
	owed     map[uint64]hal.Flags
	results  map[uint64]hal.Completion
	messages []hal.Completion // copies
	events   map[uint32]uint64
	broken   map[hal.Conn]error
	batch    [16]hal.Completion
}

func (s *side) run(test func(*side), driver hal.Driver, options hal.Options) {
	s.owed, s.results = map[uint64]hal.Flags{}, map[uint64]hal.Completion{}
	s.events, s.broken, s.bell = map[uint32]uint64{}, map[hal.Conn]error{}, hal.NewBell()
	infos, err := driver.Probe(options)
	s.must(err)
	for i := 0; s.device == nil; i++ {
		s.expect(i < len(infos), "no device is usable: %+v", infos)
		if infos[i].Unusable == "" {
			s.name = infos[i].Name
			s.device, err = driver.Open(infos[i].Name, options)
			s.must(err)
		}
	}
	defer func() {
		if s.port != nil {
			s.report(s.port.Close())
		}
		for _, f := range s.undo {
			f()
		}
		s.report(s.device.Close())
	}()
	s.limits = s.device.Info().Limits
	s.expect(s.limits.Inline >= hal.MinInline && s.limits.MaxSend >= s.limits.Inline, "the limits are %+v; wrap the device in package soft", s.limits)
	s.port, err = s.device.NewPort(s.bell)
	s.must(err)
	ctx, cancel := context.WithTimeout(context.Background(), patience)
	defer cancel()
	s.must(s.port.Connect(ctx, conn, s))
	test(s)
	if s.wire != nil {
		s.meet()
	}
}

func (s *side) report(err error) {
	s.t.Helper()
	if err != nil {
		s.t.Errorf("rule %q, side %d, device %s: %v", s.rule, s.id, s.name, err)
	}
}

// must ends this side of the test at an error.
func (s *side) must(err error) {
	s.t.Helper()
	if err != nil {
		if s.report(err); s.alone {
			s.t.FailNow()
		}
		runtime.Goexit()
	}
}

func (s *side) expect(ok bool, format string, args ...any) {
	if !ok {
		s.t.Helper()
		s.must(fmt.Errorf(format, args...))
	}
}

// Swap implements hal.Handshake.
func (s *side) Swap(_ context.Context, mine []byte) ([]byte, error) {
	_ = s.wire.SetDeadline(time.Now().Add(patience))
	var size uint32
	_, err := s.wire.Write(append(binary.BigEndian.AppendUint32(nil, uint32(len(mine))), mine...))
	if err == nil {
		err = binary.Read(s.wire, binary.BigEndian, &size)
	}
	theirs := make([]byte, min(size, hal.MaxSwap))
	if err == nil {
		_, err = io.ReadFull(s.wire, theirs)
	}
	if err != nil {
		return nil, fmt.Errorf("the other side has stopped: %w", err)
	}
	return theirs, nil
}

func (s *side) swap(mine []byte) []byte {
	s.t.Helper()
	theirs, err := s.Swap(context.Background(), mine)
	s.must(err)
	return theirs
}

// meet waits for the other side, without polling.
func (s *side) meet() { s.t.Helper(); s.swap(nil) }

// try offers d once.
func (s *side) try(d hal.Descriptor) (cookie uint64, taken bool) {
	if d.Conn == 0 {
		d.Conn = conn
	}
	s.cookie++
	d.Cookie = s.cookie
	taken = s.port.Post([]hal.Descriptor{d}) == 1
	if taken && d.Flags&hal.Signals != 0 {
		s.owed[d.Cookie] = d.Flags & hal.Signals
	}
	return d.Cookie, taken
}

// post offers d until it is taken.
func (s *side) post(d hal.Descriptor) (cookie uint64) {
	s.t.Helper()
	s.until("room for a descriptor", func() (taken bool) { cookie, taken = s.try(d); return taken })
	return cookie
}

// do runs d to its remote completion.
func (s *side) do(d hal.Descriptor) hal.Completion {
	s.t.Helper()
	d.Flags |= hal.SignalRemote
	return s.wait(s.post(d))
}

func (s *side) wait(cookie uint64) hal.Completion {
	s.t.Helper()
	s.until("a completion", func() bool { return s.owed[cookie] == 0 })
	return s.results[cookie]
}

func (s *side) waitAll() {
	s.t.Helper()
	s.until("the last completions", func() bool { return len(s.owed) == 0 })
}

func (s *side) receive() hal.Completion {
	s.t.Helper()
	s.until("a message", func() bool { return len(s.messages) > 0 })
	m := s.messages[0]
	s.messages = s.messages[1:]
	return m
}

// until polls until done holds.
func (s *side) until(what string, done func() bool) {
	s.t.Helper()
	var backoff spin.Backoff
	for start := time.Now(); !done(); {
		if s.poll() == 0 && !backoff.Wait() {
			s.expect(time.Since(start) < patience, "%s never came (connections broken: %v)", what, s.broken)
			time.Sleep(50 * time.Microsecond)
		}
	}
}

// sleepUntil is until, but sleeps on the bell whenever the port allows.
func (s *side) sleepUntil(what string, done func() bool) {
	s.t.Helper()
	for timeout := time.After(patience); !done(); {
		if s.poll() > 0 || done() || !s.port.Arm() {
			continue
		}
		select {
		case <-s.bell:
		case <-timeout:
			s.expect(false, "the bell did not ring for %s", what)
		}
	}
}

// idle polls for long enough to see what should not come.
func (s *side) idle() {
	start := time.Now()
	s.until("the end of a pause", func() bool { return time.Since(start) > settle })
}

func (s *side) poll() int {
	n := s.port.Poll(s.batch[:])
	for _, c := range s.batch[:n] {
		switch c.Kind {
		case hal.Message:
			s.expect(s.broken[c.Conn] == nil, "a message came after its connection broke")
			c.Data = bytes.Clone(c.Data)
			s.messages = append(s.messages, c)
		case hal.Event:
			s.events[c.Imm] += c.Value
		case hal.Broken:
			s.expect(c.Err != nil && s.broken[c.Conn] == nil, "a connection broke twice, or with no error")
			s.broken[c.Conn] = c.Err
		case hal.LocalDone, hal.RemoteDone:
			s.account(c)
		}
	}
	return n
}

func (s *side) account(c hal.Completion) {
	owed, level := s.owed[c.Cookie], hal.SignalLocal
	if c.Kind == hal.RemoteDone {
		level = hal.SignalRemote
	}
	s.expect(owed&level != 0 || c.Err != nil && s.results[c.Cookie].Cookie == 0, "descriptor %d got a completion that it was not owed", c.Cookie)
	s.expect(level == hal.SignalLocal || owed&hal.SignalLocal == 0, "descriptor %d completed remotely before locally", c.Cookie)
	s.results[c.Cookie] = c
	if s.owed[c.Cookie] &^= level; s.owed[c.Cookie] == 0 {
		delete(s.owed, c.Cookie)
	}
}

func (s *side) fails(c hal.Completion, what string, want ...error) {
	s.t.Helper()
	for _, err := range want {
		if errors.Is(c.Err, err) {
			return
		}
	}
	s.expect(false, "%s ended with the error %v, not %v", what, c.Err, want[0])
}

// memory is a region on each side.
type memory struct {
	name   string
	mine   *hal.Region
	theirs *hal.Remote
	key    []byte // of theirs
}

// expose makes a region on both sides, and imports the other's.
func (s *side) expose(allocate bool, size int, access hal.Access) (m memory) {
	s.t.Helper()
	var err error
	if m.name = "registered memory"; allocate {
		m.name = "allocated memory"
		m.mine, err = s.device.Alloc(size, access)
	} else {
		m.mine, err = s.device.Register(make([]byte, size), access)
	}
	s.must(err)
	s.undo = append(s.undo, func() {
		if allocate {
			s.report(m.mine.Free())
		} else {
			_ = s.device.Deregister(m.mine) // the test may have done so
		}
	})
	s.expect(len(m.mine.Bytes) == size && len(m.mine.Key) <= hal.MaxKey, "%s has %d bytes and a key of %d", m.name, len(m.mine.Bytes), len(m.mine.Key))
	m.key = s.swap(m.mine.Key)
	m.theirs = s.mustImport(m.key)
	s.expect(m.theirs.Size == uint64(size) && m.theirs.Access == access, "the import of %s is %+v", m.name, m.theirs)
	s.meet()
	return m
}

func (s *side) mustImport(key []byte) *hal.Remote {
	s.t.Helper()
	remote, err := s.device.Import(context.Background(), key)
	s.must(err)
	s.undo = append(s.undo, remote.Close)
	return remote
}

// bothKinds runs f on allocated memory, and then on registered.
func (s *side) bothKinds(size int, f func(memory)) {
	f(s.expose(true, size, hal.ReadWrite))
	f(s.expose(false, size, hal.ReadWrite))
}

// pattern returns n bytes that depend on n and the seed.
func pattern(n, seed int) []byte {
	b := make([]byte, n)
	_, _ = rand.NewChaCha8([32]byte{byte(seed), byte(seed >> 8), byte(seed >> 16), byte(n), byte(n >> 8)}).Read(b)
	return b
}

func zero(b []byte) bool { return bytes.Count(b, []byte{0}) == len(b) }

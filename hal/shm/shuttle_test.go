package shm

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"testing"
	"time"

	"github.com/doorbell/doorbell/hal"
)

// join gives two lanes a link, as that connection of the first and connection 0 of the second.
func join(t *testing.T, conn hal.Conn, lanes ...*lane) {
	mem, err := mmap(-1, nil, linkSize, readWrite, anonymous)
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(func() { unmap(mem) })
	for side, l := range lanes {
		e := l.newEnd(conn, &link{mem: mem, side: side})
		e.used.Store(true)
		l.add(e)
		conn = 0
	}
}

func newLane() *lane { return &lane{bell: hal.NewBell()} }

// talker sends the stream of messages on a lane, and checks that it gets the same.
type talker struct {
	*lane
	sent, got int
	shuttled  int
	out       [8]hal.Completion
}

// step sends a message or polls.
func (k *talker) step(send bool) error {
	if e := k.find(0); send {
		data, trip := message(k.sent), e.shuttle.next
		if k.write(e, uint64(k.sent)<<32, data[:len(data)/3], data[len(data)/3:]) {
			k.sent++
		}
		k.shuttled += int((e.shuttle.next - trip) >> tripBit)
		return nil
	}
	for _, c := range k.out[:k.Poll(k.out[:1+k.got%len(k.out)])] {
		if c.Kind != hal.Message || c.Imm != uint32(k.got) || !bytes.Equal(c.Data, message(k.got)) {
			return fmt.Errorf("message %d came as number %d, with %d bytes", k.got, c.Imm, len(c.Data))
		}
		k.got++
	}
	return nil
}

func newTalkers(t *testing.T) [2]*talker {
	pair := [2]*talker{{lane: newLane()}, {lane: newLane()}}
	join(t, 0, pair[0].lane, pair[1].lane)
	return pair
}

// The ends take steps in any order, with a mood that changes between streams and answers.
func TestShuttleAndRingKeepOneOrder(t *testing.T) {
	pair, rng := newTalkers(t), rand.New(rand.NewPCG(3, 4))
	for range 300 {
		sends := [2]int{rng.IntN(70), rng.IntN(70)}
		for range 1000 {
			side := rng.IntN(2)
			k, other := pair[side], pair[1-side]
			send, got := rng.IntN(100) < sends[side], k.got
			if err := k.step(send); err != nil {
				t.Fatal(err)
			}
			// A record that only skips to the next line may take a poll.
			if !send && k.got == got && got < other.sent && (k.step(false) != nil || k.got == got) {
				t.Fatalf("message %d has been sent, and two polls do not find it", got)
			}
		}
	}
	for _, k := range pair {
		if k.shuttled < 1000 || k.sent-k.shuttled < 4*ringCells {
			t.Errorf("%d of %d messages went by the shuttle", k.shuttled, k.sent)
		}
	}
}

func TestShuttleBetweenTwoThreads(t *testing.T) {
	const count = 20_000
	errs, deadline := make(chan error), time.Now().Add(2*time.Minute)
	for side, k := range newTalkers(t) {
		go func() {
			var err error
			for rng := rand.New(rand.NewPCG(5, uint64(side))); err == nil && min(k.sent, k.got) < count; {
				before := k.sent + k.got
				if err = k.step(k.sent < count && k.sent <= k.got+rng.IntN(3)*rng.IntN(2) && rng.IntN(3) > 0); k.sent+k.got > before {
					continue
				} else if runtime.Gosched(); err == nil && time.Now().After(deadline) {
					err = fmt.Errorf("stuck with %d sent and %d received", k.sent, k.got)
				}
			}
			errs <- err
		}()
	}
	if err := errors.Join(<-errs, <-errs); err != nil {
		t.Fatal(err)
	}
}

func TestAShuttledMessageOutlivesItsAnswer(t *testing.T) {
	pair, out := newTalkers(t), make([]hal.Completion, 1)
	first, second := pair[0].find(0), pair[1].find(0)
	pair[0].write(first, 0, nil, []byte("question"))
	if pair[1].Arm() {
		t.Error("the lane would sleep with a message in the shuttle")
	}
	pair[1].Poll(out)
	pair[1].write(second, 0, nil, []byte("answer!!"))
	if string(out[0].Data) != "question" || first.tx.cells+second.tx.cells != 0 {
		t.Errorf("the question reads %q, and the rings took %d cells", out[0].Data, first.tx.cells+second.tx.cells)
	}
}

func FuzzShuttle(f *testing.F) {
	f.Add(binary.LittleEndian.AppendUint64(nil, 8<<lengthBit))
	f.Add(binary.LittleEndian.AppendUint64(nil, (linePayload+1)<<lengthBit))
	f.Add(bytes.Repeat([]byte{0xff}, line))
	f.Fuzz(func(t *testing.T, junk []byte) {
		junk = append(junk, make([]byte, line)...)
		s, c := shuttle{line: &shuttleLine{binary.LittleEndian.Uint64(junk), [linePayload]byte(junk[8:])}}, hal.Completion{}
		if err := s.read(&c, 0); err != nil && (!errors.Is(err, hal.ErrProtocol) || s.here) {
			t.Fatalf("%v, and the turn to write is here: %v", err, s.here)
		} else if cap(c.Data) > linePayload || !bytes.HasPrefix(junk[8:], c.Data) {
			t.Fatalf("the line %x gave %x", junk[:line], c.Data)
		}
	})
}

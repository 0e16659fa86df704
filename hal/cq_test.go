package hal_test

import (
	"errors"
	"fmt"
	"testing"

	"github.com/doorbell/doorbell/hal"
)

func ExampleCQ() {
	var cq hal.CQ
	ticket := (&hal.Descriptor{Flags: hal.Signals, Cookie: 7}).Ticket()
	cq.Reusable(&ticket)
	cq.Raise(1)
	cq.Raise(1)
	cq.Finish(&ticket, 0, nil)
	cq.Finish(&ticket, 0, hal.ErrClosed) // nothing is owed any more

	out := make([]hal.Completion, 8)
	for _, c := range out[:cq.Drain(out)] {
		switch c.Kind {
		case hal.LocalDone:
			fmt.Println(c.Cookie, "is reusable")
		case hal.Event:
			fmt.Println("event", c.Imm, "rose by", c.Value)
		default:
			fmt.Println(c.Cookie, "is visible")
		}
	}
	// Output:
	// 7 is reusable
	// event 1 rose by 2
	// 7 is visible
}

func TestCQKeepsOrderAndNeverOverflows(t *testing.T) {
	var cq hal.CQ
	var pushed, drained uint64
	out := make([]hal.Completion, 3)
	for !cq.Full() {
		for range 5 {
			cq.Reject(&hal.Descriptor{Cookie: pushed}, hal.ErrRange)
			pushed++
		}
		for _, c := range out[:cq.Drain(out)] {
			if c.Cookie != drained || !errors.Is(c.Err, hal.ErrRange) {
				t.Fatalf("completion %d came as %+v", drained, c)
			}
			drained++
		}
	}
	cq.Push(hal.Completion{Kind: hal.Broken, Conn: 1})
	cq.Forget(1)
	if cq.Len() != int(pushed-drained) || cq.Len() < hal.CQDepth {
		t.Errorf("it holds %d of %d", cq.Len(), pushed-drained)
	}
}

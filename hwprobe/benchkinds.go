package hwprobe

import (
	"bytes"
	"errors"
	"fmt"
	"strings"
	"sync"

	"github.com/doorbell/doorbell/events"
)

type benchKind struct {
	name, unit string
	sizes      int
	setup      func(*trial) error // on every rank
	help       string
}

const (
	anySize = iota
	wordSize
	noSize
)

var benchKinds = []benchKind{
	{"put-rate", megaops, anySize, (*trial).puts, "puts, 64 to a flush"},
	{"put-bw", gigabytes, anySize, (*trial).puts, "the same, as bandwidth"},
	{"put-lat", nanoseconds, anySize, (*trial).putLatency, "a put, waited for"},
	{"get-rate", megaops, anySize, (*trial).gets, "gets, 64 to a flush"},
	{"get-bw", gigabytes, anySize, (*trial).gets, "the same, as bandwidth"},
	{"get-lat", nanoseconds, anySize, (*trial).getLatency, "a get, waited for"},
	{"fadd-lat", nanoseconds, wordSize, (*trial).fetchAdds, "a fetch-add, waited for"},
	{"cswap-lat", nanoseconds, wordSize, (*trial).compareSwaps, "a compare-swap, waited for"},
	{"event-lat", nanoseconds, anySize, (*trial).eventLatency, "ping-pong of puts with destination events, one way"},
	{"queue-lat", nanoseconds, anySize, (*trial).queueLatency, "ping-pong through queues, one way"},
	{"queue-rate", megaops, anySize, (*trial).queueStream, "a stream through a queue"},
	{"queue-bw", gigabytes, anySize, (*trial).queueStream, "the same, as bandwidth"},
	{"wake-lat", microseconds, noSize, (*trial).wakeLatency, "from a send until a sleeping receiver runs; needs one clock"},
	{"barrier", nanoseconds, noSize, (*trial).barriers, "a barrier of all ranks"},
	{"line-lat", nanoseconds, noSize, (*trial).lineLatency, "ping-pong of a bare cache line, one way; needs shm"},
}

var headline = []string{
	"put-rate/8", "put-bw/1048576", "get-lat/8", "get-bw/1048576", "fadd-lat/8", "event-lat/8", "queue-lat/8", "queue-rate/8",
}

func describeKinds() string {
	var text strings.Builder
	for _, k := range benchKinds {
		fmt.Fprintf(&text, "  %-11s %s\n", k.name, k.help)
	}
	return strings.TrimSuffix(text.String(), "\n")
}

// payload returns n bytes of heap that the case moves, at the trial's offset.
func (t *trial) payload(n int) []byte { return pattern(n+t.offset, 1)[t.offset:] }

// verify has the case fail unless got holds the payload at its end.
func (t *trial) verify(got func() []byte, n int) {
	t.checks = append(t.checks, func() error {
		if !bytes.Equal(got(), t.payload(n)) {
			return errors.New("the data is wrong")
		}
		return nil
	})
}

// together runs f in each of the trial's goroutines.
func (t *trial) together(f func(goroutine int) error) error {
	if t.goroutines == 1 {
		return f(0)
	}
	var all sync.WaitGroup
	errs := make([]error, t.goroutines)
	for g := range errs {
		all.Go(func() { errs[g] = f(g) })
	}
	all.Wait()
	return errors.Join(errs...)
}

func (t *trial) barriers() error {
	var r events.Request
	t.loop = func(n int) (err error) {
		for ; n > 0 && err == nil; n-- {
			if t.worker == nil {
				err = t.job.Barrier(t.ctx)
			} else if err = t.worker.Barrier(&r); err == nil {
				err = t.worker.Wait(t.ctx, &r)
			}
		}
		return err
	}
	return nil
}

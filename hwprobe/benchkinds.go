package hwprobe

import (
	"bytes"
	"errors"
	"fmt"
	"strings"
	"sync"
)

type benchKind struct {
	name, unit string
	sizes      int
	setup      func(*trial) error // on every rank
	help       string
}

const (
	anySize   = iota
	blockSize // any, and small by default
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
	{"acc-bw", gigabytes, anySize, accumulates[float64](false), "a sum of float64 into a window, flushed"},
	{"acc-float32-bw", gigabytes, anySize, accumulates[float32](false), "the same, of another type"},
	{"acc-int32-bw", gigabytes, anySize, accumulates[int32](false), "likewise"},
	{"acc-int64-bw", gigabytes, anySize, accumulates[int64](false), "likewise"},
	{"acc-complex64-bw", gigabytes, anySize, accumulates[complex64](false), "likewise"},
	{"acc-complex128-bw", gigabytes, anySize, accumulates[complex128](false), "likewise"},
	{"strided-bw", gigabytes, blockSize, strided(true, blocks), "a put into 1,024 blocks of that size, two sizes apart"},
	{"strided3-bw", gigabytes, blockSize, strided(true, 16, 8, 8), "the same, under 3 levels"},
	{"strided8-bw", gigabytes, blockSize, strided(true, 4, 4, 2, 2, 2, 2, 2, 2), "the same, under 8 levels"},
	{"vector-bw", gigabytes, blockSize, (*trial).vector, "the same, as a list of pieces"},
	{"strided-get-bw", gigabytes, blockSize, strided(false, blocks), "a get from such blocks"},
	{"strided-acc-bw", gigabytes, blockSize, accumulates[float64](true), "a sum of float64 into such blocks"},
	{"event-lat", nanoseconds, anySize, (*trial).eventLatency, "ping-pong of puts with destination events, one way"},
	{"queue-lat", nanoseconds, anySize, (*trial).queueLatency, "ping-pong through queues, one way"},
	{"queue-rate", megaops, anySize, (*trial).queueStream, "a stream through a queue"},
	{"queue-bw", gigabytes, anySize, (*trial).queueStream, "the same, as bandwidth"},
	{"am-lat", nanoseconds, anySize, (*trial).amLatency, "a call and a reply of its size, one way"},
	{"am-rate", megaops, anySize, (*trial).amStream, "a stream of active messages"},
	{"tag-lat", nanoseconds, anySize, (*trial).tagLatency, "ping-pong of tagged messages, one way"},
	{"tag-rate", megaops, anySize, (*trial).tagWindows, "tagged messages, 64 to an answer"},
	{"tag-bw", gigabytes, anySize, (*trial).tagWindows, "the same, as bandwidth"},
	{"tag-deep", megaops, anySize, (*trial).tagDeep, "as many receives as the size, matched in reverse"},
	{"wake-lat", microseconds, noSize, (*trial).wakeLatency, "from a send until a sleeper runs; needs one clock"},
	{"barrier", nanoseconds, noSize, (*trial).barriers, "a barrier of all ranks"},
	{"allreduce", nanoseconds, anySize, (*trial).allreduces, "a sum of float64 over all ranks"},
	{"broadcast", nanoseconds, anySize, (*trial).broadcasts, "a broadcast to all ranks, from the first two in turn"},
	{"line-lat", nanoseconds, noSize, (*trial).lineLatency, "ping-pong of a bare cache line, one way; needs shm"},
}

var collectives = []string{"barrier", "allreduce", "broadcast"}

var headline = []string{
	"put-rate/8", "put-bw/1048576", "get-lat/8", "get-bw/1048576", "fadd-lat/8", "event-lat/8", "queue-lat/8", "queue-rate/8",
	"am-rate/8", "tag-lat/8", "tag-lat/4096", "tag-rate/8", "tag-bw/65536", "tag-bw/1048576", "tag-deep/1024",
	"acc-bw/65536", "strided-bw/8", "strided-bw/64",
	"barrier", "allreduce/8", "allreduce/1048576",
}

func describeKinds() string {
	var text strings.Builder
	for _, k := range benchKinds {
		fmt.Fprintf(&text, "  %-18s %s\n", k.name, k.help)
	}
	return strings.TrimSuffix(text.String(), "\n")
}

// payload returns n bytes of heap that the case moves, at the trial's offset.
func (t *trial) payload(n int) []byte { return pattern(n+t.Offset, 1)[t.Offset:] }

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
	if t.Goroutines == 1 {
		return f(0)
	}
	var all sync.WaitGroup
	errs := make([]error, t.Goroutines)
	for g := range errs {
		all.Go(func() { errs[g] = f(g) })
	}
	all.Wait()
	return errors.Join(errs...)
}

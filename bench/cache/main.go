// Cache times the cache of examples/cache beside the same store behind gRPC, on this host:
//
//	go run ./bench/cache
//
// docs/performance.md describes the method.
package main

import (
	"bufio"
	"context"
	"crypto/rand"
	"encoding/binary"
	"errors"
	"flag"
	"fmt"
	"io"
	"log"
	mathrand "math/rand/v2"
	"net"
	"os"
	"os/exec"
	"slices"
	"time"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/examples/cache/table"
)

const keys = 1000

type getter func(ctx context.Context, key []byte) ([]byte, error)

var dialers = map[string]func(context.Context, string) (getter, error){"doorbell": dialDoorbell, "gRPC": dialGRPC}

func main() {
	log.SetFlags(0)
	duration := flag.Duration("time", 500*time.Millisecond, "how long one run is")
	rounds := flag.Int("rounds", 5, "how often each runs each case")
	backend := flag.String("backend", "shm", "doorbell's")
	flag.Parse()
	var err error
	if flag.NArg() == 2 {
		err = client(context.Background(), flag.Arg(0), flag.Arg(1))
	} else if err = errors.Join(os.Setenv("DOORBELL_TOKEN", rand.Text()), os.Setenv("DOORBELL_BACKEND", *backend)); err == nil {
		fmt.Println("value\tclients\tdoorbell, gets/s\tgRPC, gets/s\tratio")
		for _, size := range []int{64, 64 << 10} {
			err = errors.Join(err, compare(context.Background(), size, max(1, *rounds), *duration))
		}
	}
	if err != nil {
		log.Fatal(err)
	}
}

func keyOf(i int) []byte { return fmt.Appendf(nil, "key-%d", i) }

func compare(ctx context.Context, size, rounds int, duration time.Duration) error {
	server, err := doorbell.Listen(ctx, "127.0.0.1:0")
	if err != nil {
		return err
	}
	defer server.Close()
	store, err := table.Serve(server, 128<<20)
	for i, value := 0, make([]byte, size); i < keys && err == nil; i++ {
		binary.LittleEndian.PutUint64(value[size-8:], uint64(i))
		err = store.Set(keyOf(i), value)
	}
	if err != nil {
		return err
	}
	dir, err := os.MkdirTemp("", "cache")
	if err != nil {
		return err
	}
	defer os.Remove(dir) //nolint:errcheck // it is empty once the listener has closed
	listener, err := net.Listen("unix", dir+"/socket")
	if err != nil {
		return err
	}
	defer serveGRPC(listener, store)()
	for _, clients := range []int{2, 8} {
		var ours, theirs []float64
		for range rounds {
			a, errA := run(ctx, clients, duration, "doorbell", server.Addr())
			b, errB := run(ctx, clients, duration, "gRPC", listener.Addr())
			if err := errors.Join(errA, errB); err != nil {
				return err
			}
			ours, theirs = append(ours, a), append(theirs, b)
		}
		slices.Sort(ours)
		slices.Sort(theirs)
		fmt.Printf("%d\t%d\t%.0f\t%.0f\t%.1f\n", size, clients, ours[rounds/2], theirs[rounds/2], ours[rounds/2]/theirs[rounds/2])
	}
	return nil
}

// run returns the gets of all clients in a second. They all count up to one moment, which it tells them once they are warm.
func run(ctx context.Context, clients int, duration time.Duration, who string, address net.Addr) (rate float64, err error) {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	ins, outs := make([]io.Writer, clients), make([]io.Reader, clients)
	for i := range clients {
		cmd := exec.CommandContext(ctx, "/proc/self/exe", who, address.String())
		in, inErr := cmd.StdinPipe()
		out, outErr := cmd.StdoutPipe()
		cmd.Stderr = os.Stderr
		if err := errors.Join(inErr, outErr, cmd.Start()); err != nil {
			return 0, err
		}
		defer func() { cancel(); _ = cmd.Wait() }() // it has said all that counts
		ins[i], outs[i] = in, bufio.NewReader(out)
		if _, err := fmt.Fscanln(outs[i], new(string)); err != nil {
			return 0, fmt.Errorf("a client of %s: %w", who, err)
		}
	}
	end := time.Now().Add(duration).UnixNano()
	for _, in := range ins {
		if _, err := fmt.Fprintln(in, end); err != nil {
			return 0, err
		}
	}
	for _, out := range outs {
		var gets float64
		if _, err := fmt.Fscanln(out, &gets); err != nil {
			return 0, fmt.Errorf("a client of %s: %w", who, err)
		}
		rate += gets / duration.Seconds()
	}
	return rate, nil
}

func dialDoorbell(ctx context.Context, address string) (getter, error) {
	c, err := doorbell.Dial(ctx, address)
	if err != nil {
		return nil, err
	}
	reader, err := table.Open(ctx, c)
	return reader.Get, err
}

// client reads random keys, one at a time, and checks that each value is its key's.
func client(ctx context.Context, who, address string) error {
	if dialers[who] == nil {
		return errors.New("it takes only flags; see -help")
	}
	get, err := dialers[who](ctx, address)
	if err != nil {
		return err
	}
	names := make([][]byte, keys)
	read := func(i int) error {
		value, err := get(ctx, names[i])
		if err == nil && binary.LittleEndian.Uint64(value[len(value)-8:]) != uint64(i) {
			err = fmt.Errorf("the value of key %d is another's", i)
		}
		return err
	}
	for i := range names {
		if names[i] = keyOf(i); err == nil {
			err = read(i)
		}
	}
	var end, gets int64
	if err == nil {
		fmt.Println("warm")
		_, err = fmt.Scanln(&end)
	}
	for ; err == nil && time.Now().UnixNano() < end; gets++ {
		err = read(mathrand.IntN(keys))
	}
	if err == nil {
		fmt.Println(gets)
	}
	return err
}

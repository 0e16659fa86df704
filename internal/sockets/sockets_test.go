package sockets_test

import (
	"errors"
	"io"
	"net"
	"runtime"
	"testing"

	"github.com/doorbell/doorbell/internal/sockets"
	. "github.com/doorbell/doorbell/internal/testjob"
)

func TestManySocketsShareAGoroutineAndEachEndsOnce(t *testing.T) {
	set, listener := Must(sockets.NewSet()), Must(net.Listen("tcp", "127.0.0.1:0"))
	defer listener.Close()
	type result struct {
		heard string
		err   error
	}
	const n = 90
	before, errRefused := runtime.NumGoroutine(), errors.New("refused")
	var watches [n]sockets.Watch
	var far [n]net.Conn
	var results [n]chan result
	for i := range watches {
		var heard []byte
		far[i], results[i] = Must(net.Dial("tcp", listener.Addr().String())), make(chan result, 2)
		defer far[i].Close()
		w := &watches[i]
		w.Conn, w.Ended = Must(listener.Accept()), func(err error) { results[i] <- result{string(heard), err} }
		w.Heard = func(data []byte) error {
			if heard = append(heard, data...); string(heard) == "bad" {
				return errRefused
			}
			return nil
		}
		set.Start(w)
	}
	if now := runtime.NumGoroutine(); now > before {
		t.Errorf("%d sockets took %d goroutines", n, now-before)
	}
	long := string(make([]byte, 10_000))
	for i := range watches {
		want := []result{{long, io.EOF}, {"bad", errRefused}, {"", net.ErrClosed}}[i%3]
		if Must(io.WriteString(far[i], want.heard)); i%3 == 0 {
			_ = far[i].Close()
		} else if i%3 == 2 {
			watches[i].Close()
		}
		if got := <-results[i]; got.heard != want.heard || !errors.Is(got.err, want.err) {
			t.Errorf("socket %d heard %d bytes and ended with %v, want %d and %v", i, len(got.heard), got.err, len(want.heard), want.err)
		}
		watches[i].Close()
	}
	set.Close()
	for i := range results {
		if len(results[i]) > 0 {
			t.Errorf("socket %d ended twice", i)
		}
	}
}

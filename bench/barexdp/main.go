// Barexdp times AF_XDP itself, as the limit for the afxdp backend. It sends frames of the backend's
// sizes that were made beforehand, and reads none of what it receives: no copy, checksum or
// acknowledgement. The benchmark runs it on both hosts of `rig/hosts -pair`, as `barexdp CASE TIME`.
package main

import (
	"errors"
	"fmt"
	"log"
	"net"
	"net/netip"
	"os"
	"runtime"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/doorbell/doorbell/internal/roce"
	"github.com/doorbell/doorbell/internal/xsk"
)

func main() {
	if err := run(); err != nil {
		log.Fatal("barexdp: ", err)
	}
}

// The payload of a frame tells its kind by its size.
const (
	stop  = 0
	small = 32
)

type end struct {
	*xsk.NIC
	framer     roce.Framer
	made       map[*byte]int // the payload in each slot
	sizes      map[int]int   // of frames, by payload
	mtu, heard int
	stopped    bool
}

func (e *end) send(payload, count int) {
	s := &e.Sockets[0]
	for frame := s.Frame(); count > 0 && frame != nil; frame, count = s.Frame(), count-1 {
		if made, ok := e.made[&frame[0]]; !ok || made != payload {
			e.made[&frame[0]] = payload
			e.sizes[payload] = e.framer.Wrap(frame, &roce.Packet{Opcode: roce.SendMiddle, QP: xsk.QPPrefix << 16, Payload: make([]byte, payload)})
		}
		s.Send(e.sizes[payload])
	}
	s.Flush()
}

func (e *end) take(frame []byte) {
	e.heard++
	e.stopped = e.stopped || len(frame) <= 60
}

func run() error {
	rank := 0
	if os.Getenv("RANK") == "1" {
		rank = 1
	}
	link, err := net.InterfaceByName("eth0")
	if err != nil || len(os.Args) != 3 || os.Getenv("DOORBELL_RIG_HOSTS") == "" {
		return errors.New("it is for `go run ./bench -suite bare` to start")
	}
	duration, err := time.ParseDuration(os.Args[2])
	if err != nil {
		return err
	}
	mine, other := netip.AddrFrom4([4]byte{192, 0, 2, byte(1 + rank)}), netip.AddrFrom4([4]byte{192, 0, 2, byte(2 - rank)})
	e := &end{made: map[*byte]int{}, sizes: map[int]int{}, mtu: roce.MTU(link.MTU, mine)}
	e.framer = roce.NewFramer(roce.Path{SourceMAC: [6]byte(link.HardwareAddr), Source: mine, Target: other})
	if e.NIC, err = xsk.Open(xsk.Config{Index: link.Index, Frame: roce.FrameSize(e.mtu), Mode: os.Getenv("DOORBELL_XDP_MODE")}, func() {}); err != nil {
		return err
	}
	defer e.Close()
	if err := errors.Join(e.Accept(mine), pin(rank)); err != nil {
		return err
	}
	if stream := strings.Contains(os.Args[1], "-bw"); rank == 1 {
		e.answer(stream)
	} else {
		e.measure(stream, duration)
	}
	return nil
}

// pin takes the first or the second of the cores, as the other contestants do.
func pin(rank int) error {
	var allowed, mine unix.CPUSet
	if err := unix.SchedGetaffinity(0, &allowed); err != nil || allowed.Count() < 2 {
		return err
	}
	for cpu, seen := 0, 0; mine.Count() == 0; cpu++ {
		if allowed.IsSet(cpu) {
			if seen++; seen > rank {
				mine.Set(cpu)
			}
		}
	}
	runtime.LockOSThread()
	return unix.SchedSetaffinity(0, &mine)
}

func (e *end) answer(stream bool) {
	for take := e.take; !e.stopped; {
		if got := e.Receive(take); stream && e.heard > 0 {
			e.send(e.mtu, 64)
		} else if got > 0 {
			e.send(small, 1)
		}
	}
}

func (e *end) measure(stream bool, duration time.Duration) {
	take := e.take
	for e.Receive(take) == 0 { // until the other end is there
		e.send(small, 1)
		time.Sleep(20 * time.Millisecond)
	}
	var elapsed time.Duration
	for _, duration := range []time.Duration{duration / 4, duration} { // the first warms up
		start := time.Now()
		for e.heard, elapsed = 0, 0; elapsed < duration; elapsed = time.Since(start) {
			for range 100 {
				if !stream {
					e.send(small, 1)
				}
				for e.Receive(take) == 0 {
				}
			}
		}
	}
	e.send(stop, 1)
	value, unit := float64(elapsed)/float64(2*e.heard), "ns"
	if stream {
		value, unit = float64(e.heard*e.mtu)/float64(elapsed), "GB/s"
	}
	fmt.Printf("{\"value\": %g, \"unit\": %q}\n", value, unit)
}

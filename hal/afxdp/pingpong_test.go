//go:build rdma

package afxdp_test

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"net"
	"net/netip"
	"testing"
	"time"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/rcwire"
	. "github.com/doorbell/doorbell/internal/testjob"
	"github.com/doorbell/doorbell/internal/testproc"
)

// The test of rig/softroce runs this, with `ibv_rc_pingpong -g 1 -s 4093 -n 100 -c` in its guest.
func TestAgainstPingPong(t *testing.T) {
	hosts, _ := testproc.Hosts()
	server := hosts[0]
	const size, rounds = 4093, 100
	var conn net.Conn
	for start, err := time.Now(), io.EOF; err != nil; time.Sleep(50 * time.Millisecond) {
		conn, err = net.Dial("tcp", server+":18515")
		Expect(time.Since(start) < 2*testproc.Deadline, "%v", err)
	}
	defer conn.Close()

	// That program swaps one line of text: the LID, the queue pair, the first PSN and the GID.
	w := openWire(t, nil)
	OK(w.Connect(t.Context(), 0, swapper(func(mine []byte) ([]byte, error) {
		address, notOne := rcwire.DecodeAddress(mine)
		if notOne != nil {
			return mine, nil
		}
		line := fmt.Appendf(nil, "0000:%06x:%06x:%x\x00", address.QP, address.PSN, address.GID)
		OK(errors.Join(Err(conn.Write(line)), Err(io.ReadFull(conn, line)), Err(conn.Write([]byte("done\x00")))))
		var gid []byte
		peer := rcwire.Address{MTU: 1024, ReadsIn: 1}
		Must(fmt.Sscanf(string(line[:len(line)-1]), "%x:%x:%x:%x", &peer.LID, &peer.QP, &peer.PSN, &gid))
		peer.GID = [16]byte(gid)
		Expect(netip.AddrFrom16(peer.GID).Unmap().String() == server, "its line is %q", line)
		return peer.Encode(), nil
	})))
	data := bytes.Repeat([]byte{0x7b}, size)
	data[0] = 0 // with -c, it checks that each page starts with its number
	for range rounds {
		w.Post([]hal.Descriptor{{Flags: hal.SignalLocal, Data: data}})
		for _, c := range w.await(2) {
			Expect(c.Kind == hal.LocalDone || bytes.Equal(c.Data, data), "it sent back %d other bytes", len(c.Data))
		}
	}
	defer w.serveAfter(0)() // in case the last acknowledgement is lost
	time.Sleep(200 * time.Millisecond)
}

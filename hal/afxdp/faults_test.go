package afxdp_test

import (
	"bytes"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/safchain/ethtool"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/coll"
	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/hal/afxdp"
	. "github.com/doorbell/doorbell/internal/testjob"
	"github.com/doorbell/doorbell/internal/testproc"
)

func shell(format string, args ...any) string {
	out, err := exec.Command("sh", "-ec", fmt.Sprintf(format, args...)).CombinedOutput()
	Expect(err == nil, "%v: %s", err, out)
	return string(out)
}

func eth0() netlink.Link { return Must(netlink.LinkByName("eth0")) }

// attached returns the id of the interface's XDP program, or 0.
func attached() uint32 { return eth0().Attrs().Xdp.ProgId }

// swapBytes puts and gets around each MTU between the first two ranks.
func swapBytes(r *Rank) {
	_, all := r.Expose("window", 1<<20)
	for _, n := range []int{1, 1024, 1025, 2049, 4096, 4097, 1 << 20} {
		data, back := Pattern(n, r.Rank()), make([]byte, n)
		OK(errors.Join(all[1-r.Rank()].Put(r.Ctx, 0, data), all[1-r.Rank()].Get(r.Ctx, 0, back)))
		Expect(bytes.Equal(back, data), "%d bytes came back wrong", n)
	}
	r.Sync()
}

// Case X1.
func TestFourQueuesAndManyConnections(t *testing.T) {
	if !inRig(t, "-queues 4", "-queues 4; DOORBELL_XDP_MODE=generic DOORBELL_XDP_POLLING=busy") {
		return
	}
	Run(t, 12, func(r *Rank) { // which makes 36 connections between the two hosts
		mine, all := r.Expose("window", 12*10_000)
		for _, peer := range all {
			OK(peer.Put(r.Ctx, r.Rank()*10_000, Pattern(10_000, r.Rank())))
		}
		r.Sync()
		for rank := range all {
			Expect(bytes.HasPrefix(mine[rank*10_000:], Pattern(10_000, rank)), "the put of rank %d is wrong", rank)
		}
		if r.Rank() < 2 && !afxdp.Inspect().Generic { // only the driver counts by queue
			stats, used := Must(ethtool.Stats("eth0")), 0
			for queue := range 4 {
				used += min(1, int(stats[fmt.Sprintf("rx_queue_%d_xdp_redirect", queue)]))
			}
			Expect(used >= 3, "only %d queues had packets: %v", used, stats)
		}
		r.Sync()
	})
}

// Case X2.
func TestOpeningAgainAndAgain(t *testing.T) {
	if !inRig(t, "-hosts 1") {
		return
	}
	testproc.CheckLeaks(t)
	descriptors := 0
	for i := range Scale(200, 5) {
		OK(Must(driver().Open("eth0", hal.Options{"xdp_mode": []string{"native", "generic"}[i%2]})).Close())
		if n := len(Must(os.ReadDir("/proc/self/fd"))); i == 0 {
			descriptors = n
		} else {
			Expect(n <= descriptors && attached() == 0, "cycle %d left %d descriptors, and the program %d", i, n-descriptors, attached())
		}
	}
}

func TestAnotherProcessAndItsDeath(t *testing.T) {
	if !inRig(t, "-hosts 1") {
		return
	}
	if testproc.Role() != "" {
		Must(driver().Open("eth0", nil))
		Must(testproc.Parent().Write([]byte{1}))
		time.Sleep(testproc.Deadline)
	}
	for round := range 5 {
		var started *exec.Cmd
		holder := testproc.Start(t, "holder", func(cmd *exec.Cmd) { started = cmd })
		Must(holder.Conn.Read(make([]byte, 1)))
		if round == 0 {
			Says(Err(driver().Open("eth0", nil)), hal.ErrUnusable, "another doorbell process has the interface", "one process on each interface")
		}
		OK(started.Process.Kill()) // and it is not waited for
		OK(Must(driver().Open("eth0", nil)).Close())
		holder.Kill()
		Expect(attached() == 0, "a program is left")
	}
}

func TestAnotherXDPProgramStays(t *testing.T) {
	if !inRig(t, "-hosts 1") {
		return
	}
	program := Must(ebpf.NewProgram(&ebpf.ProgramSpec{Name: "firewall", Type: ebpf.XDP, Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, 2), asm.Return()}}))
	defer program.Close()
	for _, flags := range []int{unix.XDP_FLAGS_DRV_MODE, unix.XDP_FLAGS_SKB_MODE} {
		OK(netlink.LinkSetXdpFdWithFlags(eth0(), program.FD(), flags))
		id := attached()
		for _, mode := range []string{"", "native", "generic"} {
			Says(Err(driver().Open("eth0", hal.Options{"xdp_mode": mode})), hal.ErrUnusable, `another XDP program is attached: "firewall"`, "left alone")
		}
		Expect(id != 0 && attached() == id, "program %d has become %d", id, attached())
		OK(netlink.LinkSetXdpFdWithFlags(eth0(), -1, flags))
	}
}

// Case X3, with ends and routes that differ too.
func TestTheLargestMTUThatFits(t *testing.T) {
	var shapes []string
	for _, c := range []string{"1500; WANT=1024", "3498; WANT=2048", "9000; WANT=4096"} {
		shapes = append(shapes, "-pair -mtu "+c+" DOORBELL_XDP_MODE=native", "-pair -mtu "+c+" DOORBELL_XDP_MODE=generic")
	}
	if !inRig(t, append(shapes, "-pair -mtu 9000; WANT=1024 ON_1='link set eth0 mtu 1500'", "-pair -mtu 9000; WANT=2048 ON_0='route add 192.0.2.2 dev eth0 mtu 2200'")...) {
		return
	}
	if change := os.Getenv("ON_" + os.Getenv("HOST")); change != "" {
		shell("ip %s", change)
	}
	Run(t, 2, func(r *Rank) {
		swapBytes(r)
		got := afxdp.Inspect()
		Expect(strconv.Itoa(got.MTU) == os.Getenv("WANT") && got.Generic == (os.Getenv("DOORBELL_XDP_MODE") == "generic"), "%+v", got)
	})
}

// Case X5.
func TestTheKernelKeepsTheRest(t *testing.T) {
	if !inRig(t, "-pair", "-pair; DOORBELL_XDP_MODE=generic") {
		return
	}
	hosts, here := testproc.Hosts()
	socket := Must(net.ListenUDP("udp", &net.UDPAddr{Port: 4791}))
	defer socket.Close()
	Run(t, 2, func(r *Rank) {
		swapBytes(r)
		shell("ip neighbour flush dev eth0; ping -c 1 -W 30 %s; ping -c 1 -W 30 -s 4000 2001:db8::%d", hosts[1-here], 2-here)
		Must(meet(t)(Pattern(3000, 1)))

		// Of RoCE's own port, it takes only its queue pairs at its address.
		for _, c := range []struct {
			to     string
			prefix byte
		}{{hosts[1-here], 0xdb}, {hosts[1-here], 0}, {fmt.Sprint("2001:db8::", 2-here), 0xdb}} {
			Must(socket.WriteToUDP(append([]byte{5: c.prefix, 19: 0}, c.to...), &net.UDPAddr{IP: net.ParseIP(c.to), Port: 4791}))
		}
		OK(socket.SetDeadline(time.Now().Add(testproc.Deadline)))
		for range 2 {
			got := make([]byte, 100)
			got = got[:Must(socket.Read(got))]
			Expect((got[5] == 0) == (string(got[20:]) == hosts[here]), "the kernel got %q", got)
		}
		swapBytes(r)
	})
}

// The third host is the only way between the first two, on IPv4 and IPv6.
func TestThroughARouter(t *testing.T) {
	if !inRig(t, "-spare 1; DOORBELL_XDP_ADDRESS=198.51.100.$N", "-spare 1; DOORBELL_XDP_ADDRESS=2001:db8:1::$N") {
		return
	}
	_, here := testproc.Hosts()
	mine := os.Getenv("DOORBELL_XDP_ADDRESS")
	router, flags, v6 := "192.0.2.3", "", strings.Contains(mine, ":")
	own, other := "192.0.2."+mine[len(mine)-1:], mine[:len(mine)-1]+strconv.Itoa(2-here)
	if v6 {
		router, flags, own = "2001:db8::3", "nodad", "2001:db8::"+mine[len(mine)-1:]
	}
	shell(`ip address add %s dev eth0 %s; ip route add %s via %s
		"$DOORBELL_RIG_HOSTS" on 2 'echo 1 | tee /proc/sys/net/ipv4/ip_forward /proc/sys/net/ipv6/conf/all/forwarding
			echo 0 | tee /proc/sys/net/ipv4/conf/*/send_redirects; ip route add %[1]s via %[5]s'`, mine, flags, other, router, own)
	Run(t, 2, swapBytes)
	var forwarded int
	Must(fmt.Sscan(shell(`"$DOORBELL_RIG_HOSTS" on 2 cat /sys/class/net/eth0/statistics/tx_bytes`), &forwarded))
	Expect(forwarded > 4<<20, "the router sent %d bytes", forwarded)
}

func TestLinksThatLoseFrames(t *testing.T) {
	if inRig(t, "-loss 1", "-loss 5 -mtu 9000; DOORBELL_XDP_MODE=generic") {
		Run(t, 2, func(r *Rank) {
			swapBytes(r)
			_, all := r.Expose("window with device atomics", 8)
			for i := range uint64(500) {
				Expect(Must(all[1-r.Rank()].FetchAdd(r.Ctx, 0, 1)) == i, "fetch-add %d ran twice, or not at all", i)
			}
			Expect(afxdp.Inspect().Resent > 0, "nothing was lost")
			r.Sync()
		})
	}
}

// It compares counts, which a slow machine does not change: the bridge sets the pace.
func TestThreeSendersIntoOneReceiver(t *testing.T) {
	if !inRig(t, "-hosts 4 -rate 100") {
		return
	}
	Run(t, 4, func(r *Rank) {
		const size, total = 256 << 10, 60
		_, all := r.Expose("window", size)
		var puts, resent [4]uint64
		for data := make([]byte, size-8); r.Rank() > 0 && Must(all[0].FetchAdd(r.Ctx, 0, 1)) < total; puts[r.Rank()]++ {
			OK(all[0].Put(r.Ctx, 8, data))
		}
		resent[r.Rank()] = afxdp.Inspect().Resent
		for _, counts := range [][]uint64{puts[:], resent[:]} {
			OK(r.World().Do(r.Ctx, coll.Allreduce(counts, counts, coll.Sum)))
		}
		again := resent[1] + resent[2] + resent[3]
		t.Log(puts, resent)
		Expect(slices.Min(puts[1:]) >= total/3/3 && again > 0 && again < total*size/1024/2, "the senders made %v puts, and sent %v packets again", puts[1:], resent[1:])
	})
}

func TestAPathThatFails(t *testing.T) {
	if !inRig(t, "; DOORBELL_PEER_TIMEOUT=500ms") {
		return
	}
	_, here := testproc.Hosts()
	w, h := openWire(t, hal.OptionsFrom(driver(), os.Getenv)), meet(t)
	for conn, c := range [][3]string{
		{`"$DOORBELL_RIG_HOSTS" on bridge nft "'table bridge wall { chain frames { type filter hook forward priority 0; udp dport 4791 drop; }; }'"`, ":", "no answer for 500ms: the peer has gone, or the path drops UDP port 4791"},
		{"ip link set eth0 down", "ip link set eth0 up", "the interface is down"},
	} {
		if OK(w.Connect(t.Context(), hal.Conn(conn), h)); here == 0 {
			shell("%s", c[0])
			w.Post([]hal.Descriptor{{Conn: hal.Conn(conn), Flags: hal.SignalRemote}})
			out := make([]hal.Completion, 1)
			for start := time.Now(); out[0].Kind != hal.Broken && time.Since(start) < testproc.Deadline; time.Sleep(time.Millisecond) {
				w.Poll(out)
			}
			Says(out[0].Err, doorbell.ErrPeerLost, "eth0, to 192.0.2.2", c[2])
			shell("%s", c[1])
		}
		Must(h(nil))
	}
}

package hwprobe

import (
	"bufio"
	"encoding/csv"
	"fmt"
	"os/exec"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/cilium/ebpf"
	"github.com/cilium/ebpf/asm"
	"github.com/vishvananda/netlink"

	. "github.com/doorbell/doorbell/internal/testjob"
	"github.com/doorbell/doorbell/internal/testproc"
)

// onHosts reports whether the test runs on the first of two hosts. If not, it runs it there.
func onHosts(t *testing.T) bool {
	if hosts, _ := testproc.Hosts(); len(hosts) > 0 {
		return true
	}
	Root(t)
	shell(t)
	testproc.RunOnHosts(t, []string{"-first", "-queues", "4", "-mtu", "2000"}, nil)
	return false
}

func attachXDP() {
	program := Must(ebpf.NewProgram(&ebpf.ProgramSpec{Type: ebpf.XDP, Instructions: asm.Instructions{asm.Mov.Imm(asm.R0, 2), asm.Return()}}))
	defer program.Close()
	OK(netlink.LinkSetXdpFd(Must(netlink.LinkByName("eth0")), program.FD()))
}

func TestShowAgainstEthtoolAndIP(t *testing.T) {
	if _, err := exec.LookPath("ethtool"); err != nil {
		testproc.Skip(t, "it needs ethtool")
	} else if !onHosts(t) {
		return
	}
	attachXDP()
	Must(exec.Command("ethtool", "-L", "eth0", "tx", "3").Output())
	d := shown("ETH0")[0]
	p, i := d.Ports[0], d.Ports[0].Interface
	ethtool := words(output(exec.Command("sh", "-c", "ethtool eth0; ethtool -i eth0; ethtool -l eth0")))
	for _, want := range []string{
		fmt.Sprintf("Speed: %vMb/s", 1000**p.RateGbps), "Link detected: " + map[string]string{"active": "yes", "down": "no"}[*p.State],
		"driver: " + *d.Driver + " ", joined(" ", "firmware-version:", text("%s", d.Firmware), "expansion"), joined(" ", "bus-info:", text("%s", d.PCI.Address), "supports"),
		fmt.Sprintf("maximums: RX: %d TX: %d ", *i.MaxRxQueues, *i.MaxTxQueues), fmt.Sprintf("settings: RX: %d TX: %d ", *i.RxQueues, *i.TxQueues),
	} {
		if !strings.Contains(ethtool, want) {
			t.Errorf("ethtool does not say %q, but %s", want, ethtool)
		}
	}
	ip := words(output(exec.Command("ip", "address", "show", "eth0")))
	var addresses []string
	for _, m := range regexp.MustCompile(`inet6? (\S+)`).FindAllStringSubmatch(ip, -1) {
		addresses = append(addresses, m[1])
	}
	if !strings.Contains(ip, fmt.Sprintf("mtu %d xdp/id:%d ", *i.MTU, *i.XDPProgram)) || !strings.Contains(ip, "link/ether "+*i.MAC) || !slices.Equal(addresses, i.Addresses) {
		t.Errorf("ip says %s, and it shows %+v", ip, i)
	}
	if i.XDPFeatures != nil && !slices.Contains(i.XDPFeatures, "redirect") || slices.Contains(i.XDPFeatures, "xsk-zerocopy") {
		t.Errorf("veth has the XDP features %v", i.XDPFeatures)
	}
	if afxdp, tcp := d.Backends[0].Primitives, d.Backends[1].Primitives; afxdp["put"] != native || tcp["put"] != software || tcp["mapping"] != absent {
		t.Errorf("the primitives are %v and %v", afxdp, tcp)
	}
}

// Where it can, the test mends a fault with the very command that it is told.
func TestFindingsOnAnInterface(t *testing.T) {
	if !onHosts(t) {
		return
	}
	sh := shell(t)
	const user = "setpriv --reuid 65534 --regid 65534 --clear-groups "
	doctor := func(prefix string) (diagnosis, int) {
		cmd := sh(prefix + "hwprobe doctor --json --interval 1ms --backend AFXDP")
		return parsed[diagnosis](output(cmd)), cmd.ProcessState.ExitCode()
	}
	fill := strings.NewReplacer("ADDRESS/PREFIX", "192.0.2.1/24").Replace
	for _, c := range []struct{ code, fault, before string }{
		{code: "port-down", fault: "ip link set eth0 down"},
		{code: "no-address", fault: "ip address flush eth0"},
		{code: "mtu", fault: "ip link set eth0 mtu 300"},
		{code: "xdp-program"},
		{code: "memlock", before: "ulimit -S -l 64; " + user},
		{code: "setting", before: "DOORBELL_XDP_MODE=quick "},
		{code: "no-device", before: "unshare --net "},
		{code: "no-rights", before: user},
	} {
		if Must(output(sh(c.fault))); c.code == "xdp-program" {
			attachXDP()
		}
		d, exit := doctor(c.before)
		f := d.find(c.code)
		if f == nil || f.Severity != "error" || d.OK || exit != failure {
			t.Fatalf("for %s, it ends with %d and finds %+v", c.code, exit, d)
		} else if c.before == "" {
			if plain := sh("hwprobe doctor --interval 1ms"); !strings.Contains(Must(output(plain)), "note: eth0") || plain.ProcessState.ExitCode() != 0 {
				t.Errorf("%s of an interface that nobody has named is more than a note, or less", c.code)
			}
			Must(output(sh(fill(f.Advice) + "\nuntil ip -brief link show eth0 | grep -q ' UP '; do sleep 0.02; done")))
		}
		if d, exit := doctor(""); len(d.Findings) > 0 || exit != 0 {
			t.Errorf("once %s is mended, it ends with %d and finds %+v", c.code, exit, d)
		}
	}
	// Setting these up, or giving them an address, would mend nothing.
	for script, want := range map[string]string{
		"ip link add lone up type veth peer far; until ip link show lone | grep -q NO-CARRIER; do sleep 0.02; done; hwprobe doctor --json --interval 1ms lone": "cable, and the port",
		"ip link add bridge1 type bridge; ip link add member up master bridge1 type veth peer end; ip link set end up\n" +
			"until ip -brief link show member | grep -q ' UP '; do sleep 0.02; done; hwprobe doctor --json --interval 1ms member": "name the bridge",
	} {
		if d := parsed[diagnosis](output(sh(script))); d.OK || slices.ContainsFunc(d.Findings, func(f finding) bool { return !strings.Contains(f.Advice, want) }) {
			t.Errorf("after %s, it finds %+v", script, d)
		}
	}
	if cmd := sh("hwprobe doctor eth9"); cmd.Run() == nil || cmd.ProcessState.ExitCode() != exitUnknown {
		t.Errorf("for an unknown device, it ends with %v", cmd.ProcessState)
	}
}

func TestTwoHostsWithNoLauncher(t *testing.T) {
	if !onHosts(t) {
		return
	}
	sh := shell(t)
	// meet runs the line that the listener prints on the other host, with more flags.
	meet := func(listen, more string) (here, there string, err error) {
		var out strings.Builder
		listener := sh("exec env " + listen)
		listener.Stdout = &out
		said := bufio.NewScanner(Must(listener.StderrPipe()))
		OK(listener.Start())
		said.Scan()
		said.Scan()
		called, err := sh(`"$DOORBELL_RIG_HOSTS" on 1 "$1"`, strings.NewReplacer("check 192.0.2.1:7", "bench 192.0.2.1:7").Replace(said.Text())+more).CombinedOutput()
		for said.Scan() {
		}
		if ended := listener.Wait(); (ended == nil) != (err == nil) {
			t.Errorf("the listener ends with %v, and the caller with %v\n%s", ended, err, called)
		}
		return out.String(), string(called), err
	}
	for _, c := range [][2]string{{"hwprobe check --listen=", "tcp"}, {"DOORBELL_BACKEND=afxdp hwprobe check --device eth0 --listen [2001:db8::1]:4000", "afxdp"}} {
		if here, there, err := meet(c[0], ""); err != nil || here != there || !strings.Contains(there, "All is right between 2 ranks over "+c[1]) {
			t.Errorf("%s: %v\n%s%s", c[0], err, here, there)
		}
	}

	before := shown("eth0")[0].Ports[0].Counters
	here, there, err := meet("hwprobe bench --listen=5000", " --case TAG-LAT,put-bw/1k..4k --sizes '1 KiB' --time 5ms --percentiles --csv")
	if rows, _ := csv.NewReader(strings.NewReader(there)).ReadAll(); err != nil || len(rows) != 5 || strings.Join(rows[1][:5], " ") != "tag-lat 1024 tcp any worker" ||
		rows[0][9] != "p99" || rows[1][9] == "" || rows[2][9] != "" || !strings.Contains(here, "put-bw in GB/s, by size") {
		t.Errorf("%v\n%s%s", err, here, there)
	}
	if after := shown("eth0")[0].Ports[0].Counters; *after.TxBytes < *before.TxBytes+64*7<<10 || *after.RxPackets == *before.RxPackets {
		t.Errorf("the interface has sent %d bytes", *after.TxBytes-*before.TxBytes)
	}
	if _, there, err := meet("hwprobe bench --listen --case barrier", " --case tag-lat"); err == nil || !strings.Contains(there, "different flags") {
		t.Errorf("with other cases: %v\n%s", err, there)
	}
	if _, there, err := meet("hwprobe check --listen 7", ""); err == nil || !strings.Contains(there, `runs "bench", and rank 0 runs "check"`) {
		t.Errorf("with another command: %v\n%s", err, there)
	}
}

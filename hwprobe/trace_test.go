package hwprobe

import (
	"bytes"
	"compress/gzip"
	"errors"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/gopacket/gopacket"
	"github.com/gopacket/gopacket/layers"
	"github.com/gopacket/gopacket/pcapgo"

	"github.com/doorbell/doorbell/hal/afxdp"
	"github.com/doorbell/doorbell/internal/roce"
	. "github.com/doorbell/doorbell/internal/testjob"
)

// Opcodes, as they are on the wire.
const sendOnlyImm, writeOnlyImm, ack, atomicAck = 0x05, 0x0b, 0x11, 0x12

// captures returns the same frames as pcapng, and as pcap that keeps 100 bytes of each.
func captures() (ng, old []byte) {
	framer := roce.NewFramer(roce.Path{Source: netip.MustParseAddr("2001:db8::1"), Target: netip.MustParseAddr("2001:db8::2"), Tagged: true, VLAN: 7})
	var frames [][]byte
	for _, p := range []roce.Packet{
		{Opcode: sendOnlyImm, QP: 17, PSN: 5, Imm: 9, Payload: make([]byte, 1001)}, {Opcode: ack, Syndrome: 0x60}, {Opcode: atomicAck, Operand: 255}, {Opcode: ack},
	} {
		frame := make([]byte, roce.FrameSize(1024))
		frames = append(frames, frame[:framer.Wrap(frame, &p)])
	}
	frames[2][len(frames[2])-1]++
	frames[3][roce.EthernetSize+roce.TagSize+roce.IPv6Size+roce.UDPSize+1] = 1 // the version
	var a, b bytes.Buffer
	first, second := Must(createCapture("-", "eth0", &a)), pcapgo.NewWriter(&b)
	OK(second.WriteFileHeader(100, layers.LinkTypeEthernet))
	for i, frame := range append(frames, make([]byte, 60)) {
		kept := frame[:min(len(frame), 100)]
		OK(errors.Join(first.add(afxdp.Frame{Time: time.Unix(1, 0), Missed: i % 2, Data: frame}),
			second.WritePacket(gopacket.CaptureInfo{Timestamp: time.Unix(1, 0), CaptureLength: len(kept), Length: len(frame)}, kept)))
	}
	return a.Bytes(), b.Bytes()
}

func TestTraceReadsCaptures(t *testing.T) {
	ng, old := captures()
	var zipped bytes.Buffer
	zipper := gzip.NewWriter(&zipped)
	OK(errors.Join(Err(zipper.Write(ng)), zipper.Close()))
	whole := []string{
		"2001:db8::1 > 2001:db8::2 vlan 7 send qp 0x000011 psn 5 imm 0x9 payload 1001\n", "NAK: out of sequence (after 1 missed)\n",
		"result 0xff WRONG ICRC\n", "vlan 7 MALFORMED (after 1 missed)\n", "4 packets; 2 missed; 1 not RoCEv2",
	}
	for i, c := range []struct {
		file  []byte
		count uint
		want  []string
	}{
		{ng, 0, whole}, {zipped.Bytes(), 0, whole}, {ng, 1, []string{"payload 1001\n1 packet;"}}, {old, 0, []string{"payload 1001 (cut short)\n", "4 packets"}},
		{ng[:len(ng)-30], 0, []string{"MALFORMED", "cut short after 4 frames"}}, {old[:24+16], 0, []string{"cut short after 0 frames"}}, {nil, 0, []string{"no pcap"}}, {[]byte("some other kind of file altogether"), 0, []string{"no pcap"}},
	} {
		var out strings.Builder
		if err := (&traceFlags{read: "-", count: c.count}).run(t.Context(), bytes.NewReader(c.file), &out, &out); err != nil {
			out.WriteString(err.Error())
		}
		for _, want := range c.want {
			if !strings.Contains(out.String(), want) {
				t.Errorf("file %d: no %q in\n%s", i, want, &out)
			}
		}
	}
	path := filepath.Join(t.TempDir(), "capture")
	OK(os.WriteFile(path, ng, 0o600))
	lines := strings.Split(Must(probe("trace", "--json", "--read", path)), "\n")
	if p := parsed[tracedPacket](lines[0], nil); *p.Opcode != "send" || *p.QP != 0x11 || *p.PSN != 5 || *p.VLAN != 7 || p.Fault != nil || p.To != "2001:db8::2" {
		t.Errorf("the JSON is %s", lines)
	}
}

func TestTraceOnATerminal(t *testing.T) {
	path := filepath.Join(t.TempDir(), "capture")
	file := Must(createCapture(path, "eth0", nil))
	const long = "2001:db8:1111:2222:3333:4444:5555:"
	for _, c := range []struct {
		from, to string
		packet   roce.Packet
	}{
		{"192.0.2.2", "192.0.2.1", roce.Packet{Opcode: ack, QP: 0xdb45fe, PSN: 8355740}},
		{"192.0.2.1", "192.0.2.2", roce.Packet{Opcode: sendOnlyImm, QP: 0xdbaea1, PSN: 8355740, Imm: 0xffffffd4, Payload: make([]byte, 57)}},
		{long + "6666", long + "7777", roce.Packet{Opcode: writeOnlyImm, QP: 17, PSN: 5, Addr: 0x7f0012345000, RKey: 0xabcdef01, Length: 8, Imm: 1, Payload: make([]byte, 8)}},
	} {
		framer, frame := roce.NewFramer(roce.Path{Source: netip.MustParseAddr(c.from), Target: netip.MustParseAddr(c.to)}), make([]byte, roce.FrameSize(1024))
		OK(file.add(afxdp.Frame{Time: time.Unix(1, 0), Data: frame[:framer.Wrap(frame, &c.packet)]}))
	}
	OK(file.close())
	const want = `00:00:01.000000 192.0.2.2 > 192.0.2.1 ack qp 0xdb45fe psn 8355740
00:00:01.000000 192.0.2.1 > 192.0.2.2 send qp 0xdbaea1 psn 8355740
                imm 0xffffffd4 payload 57
00:00:01.000000 2001:db8:1111:2222:3333:4444:5555:6666
                > 2001:db8:1111:2222:3333:4444:5555:7777 write qp 0x000011 psn 5
                addr 0x7f0012345000 rkey 0xabcdef01 length 8 imm 0x1 payload 8
`
	trace := func(rest string) string {
		return strings.ReplaceAll(onTerminal(shell(t)(`TZ=UTC hwprobe trace --read "$1" 2>/dev/null`+rest, path)), "\r", "")
	}
	if got := trace(""); got != want {
		t.Errorf("a terminal shows\n%s", got)
	}
	if got := trace(" | cat"); got != strings.ReplaceAll(want, "\n               ", "") {
		t.Errorf("a pipe gets\n%s", got)
	}
}

func FuzzTrace(f *testing.F) {
	ng, old := captures()
	f.Add(ng)
	f.Add(old)
	f.Fuzz(func(t *testing.T, file []byte) {
		_ = readCapture("-", bytes.NewReader(file), func(frame captured) error {
			if p := describeFrame(frame); p != nil {
				if line := joined(" ", p.fields()...); line != printable(line) {
					t.Errorf("it prints %q", line)
				}
			}
			return nil
		})
	})
}

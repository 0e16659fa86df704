package hwprobe

import (
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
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

// captures returns the same frames as pcapng, and as pcap that keeps 100 bytes of each.
func captures() (ng, old []byte) {
	framer := roce.NewFramer(roce.Path{Source: netip.MustParseAddr("2001:db8::1"), Target: netip.MustParseAddr("2001:db8::2"), Tagged: true, VLAN: 7})
	var frames [][]byte
	for _, p := range []roce.Packet{
		{Opcode: 0x05, QP: 17, PSN: 5, Imm: 9, Payload: make([]byte, 1001)}, {Opcode: 0x11, Syndrome: 0x60}, {Opcode: 0x12, Operand: 255}, {Opcode: 0x11},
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
		"2001:db8::1 > 2001:db8::2 vlan 7 send qp 0x000011 psn 5 imm 0x9 1001 B\n", "NAK: out of sequence (after 1 missed)\n",
		"result 0xff WRONG ICRC\n", "vlan 7 MALFORMED (after 1 missed)\n", "4 packets; 2 missed; 1 not RoCEv2",
	}
	for i, c := range []struct {
		file  []byte
		count uint
		want  []string
	}{
		{ng, 0, whole}, {zipped.Bytes(), 0, whole}, {ng, 1, []string{"1001 B\n1 packets"}}, {old, 0, []string{"1001 B (cut short)\n", "4 packets"}},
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

func FuzzTrace(f *testing.F) {
	ng, old := captures()
	f.Add(ng)
	f.Add(old)
	f.Fuzz(func(t *testing.T, file []byte) {
		_ = readCapture("-", bytes.NewReader(file), func(frame captured) error {
			if line := fmt.Sprint(describeFrame(frame)); line != printable(line) {
				t.Errorf("it prints %q", line)
			}
			return nil
		})
	})
}

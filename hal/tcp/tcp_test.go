package tcp

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/hal/haltest"
)

func TestConformance(t *testing.T) { haltest.Run(t, driver{}, nil) }

func Example() {
	driver, _ := hal.Lookup("tcp")
	devices, _ := driver.Probe(nil)
	fmt.Println(devices[0].Name, devices[0].Native.Names())
	// Output: any [order]
}

func TestItIsAShortModelOfPublicPackages(t *testing.T) {
	paths, _ := filepath.Glob("*.go")
	lines := 0
	for _, path := range paths {
		source, err := os.ReadFile(path)
		if strings.HasSuffix(path, "_test.go") {
			continue
		} else if err != nil || strings.Contains(string(source), "/internal/") {
			t.Errorf("%s imports an internal package, or %v", path, err)
		}
		lines += strings.Count(string(source), "\n")
	}
	if lines < 100 || lines >= 600 {
		t.Errorf("it has %d lines", lines)
	}
}

func TestOrderOfAPeersAddresses(t *testing.T) {
	d := new(device)
	for _, text := range []string{"127.0.0.1/8", "172.17.0.1/16", "192.0.2.1/24", "2001:db8::1/64"} {
		d.local = append(d.local, netip.MustParsePrefix(text))
	}
	d.addresses = d.local
	for offered, want := range map[string]string{
		"172.17.0.1 198.51.100.2 192.0.2.2 2001:db8::2 127.0.0.1": "[192.0.2.2 2001:db8::2 198.51.100.2]",
		"172.17.0.1 192.0.2.1 127.0.0.1":                          "[127.0.0.1]",
		"192.0.2.2 127.0.0.1 ::1":                                 "[192.0.2.2]",
		"192.0.2.1":                                               "[192.0.2.1]",
	} {
		var theirs []netip.Addr
		for text := range strings.FieldsSeq(offered) {
			theirs = append(theirs, netip.MustParseAddr(text))
		}
		if got := fmt.Sprint(d.candidates(theirs)); got != want {
			t.Errorf("of %s it tries %s", offered, got)
		}
	}
}

// However the stream is cut, the messages before the first fault arrive, and then a clear error.
func FuzzReceive(f *testing.F) {
	f.Add([]byte("\x03\x00\x00\x00\x07\x00\x00\x00abc\x00\x00\x00\x00\x00\x00\x00\x00"), uint8(1))
	f.Add([]byte("\x09\x00\x00\x00\x07\x00\x00\x00cut"), uint8(200))
	f.Add([]byte("GET / HTTP/1.1\r\n"), uint8(3))
	f.Fuzz(func(t *testing.T, stream []byte, step uint8) {
		var want []string
		wantErr := hal.ErrPeerLost
		for rest := stream; len(rest) >= headerSize; {
			n := int(binary.LittleEndian.Uint32(rest))
			if n > maxSend {
				wantErr = hal.ErrProtocol
			}
			if n > maxSend || n > len(rest)-headerSize {
				break
			}
			want, rest = append(want, string(rest[headerSize:][:n])), rest[headerSize+n:]
		}
		fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK, 0)
		if err != nil {
			t.Fatal(err)
		}
		defer unix.Close(fds[0]) //nolint:errcheck // a test's socket
		defer unix.Close(fds[1]) //nolint:errcheck // likewise
		c, room, out := &conn{fd: fds[0]}, make([]byte, headerSize+maxSend), make([]hal.Completion, 1)
		var cq hal.CQ
		var got []string
		for err == nil {
			n, _ := unix.Write(fds[1], stream[:min(len(stream), 1+int(step))])
			if stream = stream[max(n, 0):]; len(stream) == 0 {
				_ = unix.Shutdown(fds[1], unix.SHUT_WR)
			}
			for _, err = c.receive(&cq, room); cq.Drain(out) > 0; {
				got = append(got, string(out[0].Data))
			}
		}
		if !errors.Is(err, wantErr) || fmt.Sprintf("%q", got) != fmt.Sprintf("%q", want) {
			t.Errorf("got %q and %v, want %q and %v", got, err, want, wantErr)
		}
	})
}

// Only addresses that the peer has offered would be dialled, and only so many.
func FuzzOffer(f *testing.F) {
	f.Add([]byte(`{"Secret":[1,2],"Port":7,"Addresses":["192.0.2.2","2001:db8::2","127.0.0.1"]}`))
	f.Add([]byte(`{"Addresses":["192.0.2.1"]}`))
	f.Add([]byte(`{"Port":65536}`))
	own := []netip.Prefix{netip.MustParsePrefix("192.0.2.1/24")}
	f.Fuzz(func(t *testing.T, b []byte) {
		var o offer
		if !o.decode(b) {
			return
		}
		d := new(device)
		d.local, d.addresses = own, own
		tries := d.candidates(o.Addresses)
		if len(tries) > maxAddresses || len(tries) == 0 && len(o.Addresses) > 0 ||
			slices.ContainsFunc(tries, func(a netip.Addr) bool { return !a.IsValid() || !slices.Contains(o.Addresses, a) }) {
			t.Errorf("of %v it tries %v", o.Addresses, tries)
		}
	})
}

package afxdp

import (
	"bytes"
	"encoding/binary"
	"net"
	"os"
	"testing"
	"time"

	"golang.org/x/sys/unix"
)

// framesOf returns what a trace with that much room for a record makes of these.
func framesOf(t *testing.T, room int, records ...[]byte) (frames []Frame) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		t.Fatal(err)
	}
	file := os.NewFile(uintptr(pair[0]), "trace")
	defer file.Close()
	for _, record := range records {
		if err == nil {
			err = unix.Send(pair[1], record, unix.MSG_DONTWAIT)
		}
	}
	if _ = unix.Close(pair[1]); err != nil {
		t.Fatal(err)
	}
	c, err := net.FileConn(file)
	if err == nil {
		err = read(t.Context(), c.(*net.UnixConn), make([]byte, room), func(f Frame) error {
			f.Data = bytes.Clone(f.Data)
			frames = append(frames, f)
			return nil
		})
	}
	if err != nil {
		t.Fatal(err)
	}
	return frames
}

// What a tap encodes comes back as it was. Any other record gives a frame of its own bytes alone,
// or ends the trace if it is too short. Both are cut to the reader's room.
func FuzzTraceRecord(f *testing.F) {
	const room = 64
	for _, n := range []int{0, recordHeader - 1, recordHeader, room - recordHeader, room, room + 1} {
		f.Add(bytes.Repeat([]byte{1}, n), uint32(n)<<25, n%2 == 0)
	}
	f.Fuzz(func(t *testing.T, b []byte, missed uint32, sent bool) {
		b = b[:min(len(b), 4*room)]
		before := time.Now()
		sound := new(tap).encode(&reader{missed: missed}, b, sent)
		frames, want := framesOf(t, room, sound, b, sound), 3
		if len(b) < recordHeader {
			want = 1
		}
		if len(frames) != want {
			t.Fatalf("%d frames came, not %d", len(frames), want)
		}
		for i, got := range frames {
			if i == 1 {
				header := binary.LittleEndian.AppendUint32(binary.LittleEndian.AppendUint64(nil, uint64(got.Time.UnixNano())), uint32(got.Missed))
				if !bytes.HasPrefix(b, header) || got.Missed < 0 || got.Sent != (b[len(header)] == 1) || !bytes.Equal(got.Data, b[recordHeader:min(len(b), room)]) {
					t.Errorf("the record gave %+v", got)
				}
			} else if got.Time.Sub(before).Abs() > time.Hour || got.Missed != int(missed) || got.Sent != sent || !bytes.Equal(got.Data, b[:min(len(b), room-recordHeader)]) {
				t.Errorf("frame %d came back as %+v", i, got)
			}
		}
	})
}

package soft

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"strings"
	"testing"

	"github.com/doorbell/doorbell/hal"
)

// script is a wire that delivers the frames that it is given and swallows those sent to it.
type script struct {
	hal.Port
	frames []hal.Completion
}

func (*script) Connect(context.Context, hal.Conn, hal.Handshake) error { return nil }
func (*script) Post(batch []hal.Descriptor) int                        { return len(batch) }
func (*script) Disconnect(hal.Conn)                                    {}
func (*script) Arm() bool                                              { return true }
func (*script) Close() error                                           { return nil }

func (s *script) Poll(out []hal.Completion) int {
	n := copy(out, s.frames)
	s.frames = s.frames[n:]
	return n
}

// A peer that knows a region's id sends any frames at all, while a get and an atomic await their answers.
func FuzzFrames(f *testing.F) {
	args := func(values ...uint64) []byte { b, _ := binary.Append(nil, binary.LittleEndian, values); return b }
	f.Add(uint32(kindPut), append(args(0, 60, 8, 0), "12345678"...), uint32(kindPut), append(args(0, 0, 1, 0), "too long"...))
	f.Add(uint32(kindGet), args(0, 1, ^uint64(0)), uint32(kindFetchAdd), args(0, 64, 1))
	f.Add(uint32(kindData), make([]byte, 9), uint32(kindValue), args(1))
	f.Add(uint32(kindAck)|3<<16, []byte{}, uint32(kinds), []byte{})
	f.Add(uint32(kindAck)|1<<16|200<<8, []byte{}, uint32(kindCompareSwap), args(0))
	f.Fuzz(func(t *testing.T, imm1 uint32, data1 []byte, imm2 uint32, data2 []byte) {
		var regions Regions
		all := make([]byte, 3*64)
		region, _ := regions.Register(all[64:128], hal.ReadWrite)
		remote, _ := Import(region.Key)
		wire := new(script)
		p, _ := NewPort(&regions, hal.NewBell(), 1024, func(hal.Bell) (hal.Port, error) { return wire, nil })
		_ = p.Connect(t.Context(), 0, nil)
		p.Post([]hal.Descriptor{
			{Op: hal.OpGet, Flags: hal.SignalRemote, Cookie: 1, Remote: remote, Data: all[64:72]},
			{Op: hal.OpFetchAdd, Flags: hal.SignalRemote, Cookie: 2, Remote: remote},
		})
		p.mu.Lock()
		for _, c := range []hal.Completion{{Imm: imm1, Data: bytes.Clone(data1)}, {Imm: imm2, Data: bytes.Clone(data2)}} {
			copy(c.Data, region.Key[2:10])
			wire.frames = append(wire.frames, c)
		}
		p.mu.Unlock()

		out := make([]hal.Completion, 16)
		n := p.Poll(out)
		_ = p.Close()
		done := map[uint64]int{}
		for _, c := range out[:n+p.Poll(out[n:])] {
			if c.Kind == hal.Broken && !errors.Is(c.Err, hal.ErrProtocol) && !errors.Is(c.Err, errGoodbye) {
				t.Errorf("the connection broke with %v", c.Err)
			}
			done[c.Cookie]++
		}
		if done[1] != 1 || done[2] != 1 {
			t.Errorf("the descriptors completed %d and %d times", done[1], done[2])
		}
		if !bytes.Equal(all[:64], make([]byte, 64)) || !bytes.Equal(all[128:], all[:64]) {
			t.Error("a frame reached outside the region")
		}
	})
}

type scripted struct {
	NoRegions
	wire *script
}

func (scripted) Info() hal.DeviceInfo {
	return hal.DeviceInfo{Native: hal.CapOrder, Limits: hal.Limits{Inline: 4096, MaxSend: 4096}}
}
func (d scripted) NewPort(hal.Bell) (hal.Port, error) { return d.wire, nil }
func (scripted) Close() error                         { return nil }

// mirror is the handshake of a peer that is just like this end.
type mirror struct{}

func (mirror) Swap(_ context.Context, mine []byte) ([]byte, error) { return mine, nil }

// A peer sends any bytes on one connection, in two packets that come in either order. The other connection goes on.
func FuzzPackets(f *testing.F) {
	record := func(k kind, body string) string {
		return string(binary.LittleEndian.AppendUint32([]byte{^byte(k), 255, 255, 255}, uint32(len(body)))) + body
	}
	hello := record(kindMessage, "\x07\x00\x00\x00\x00\x00\x00\x00hello")
	f.Add([]byte(hello[:11]), []byte(hello[11:]), true)
	f.Add([]byte(record(kindMessage, "cut")), []byte(hello), false)
	f.Add([]byte("\x00\x00\x00\x00\xff\xff\xff\x7f"), []byte{}, false)
	f.Add([]byte(record(kindCredit, "12345678")), []byte(record(kindRecall, "12345678")), true)
	f.Add([]byte(record(kindLease, "12345678")), []byte(record(kindGoodbye, "")), false)
	f.Fuzz(func(t *testing.T, first, second []byte, swapped bool) {
		wire := new(script)
		port, _ := Wrap(scripted{wire: wire}).NewPort(hal.NewBell())
		defer port.Close()
		p := port.(*Port)
		if err := errors.Join(p.Connect(t.Context(), 0, mirror{}), p.Connect(t.Context(), 1, mirror{})); err != nil {
			t.Fatal(err)
		}
		p.mu.Lock()
		number := p.conn(0).expected
		wire.frames = []hal.Completion{{Imm: number, Data: first}, {Imm: number + 1, Data: second}, {Conn: 1, Imm: p.conn(1).expected, Data: []byte(hello)}}
		if swapped {
			wire.frames[0], wire.frames[1] = wire.frames[1], wire.frames[0]
		}
		p.mu.Unlock()

		heard, out := map[hal.Conn]string{}, make([]hal.Completion, 1)
		for p.Poll(out) > 0 {
			switch c := out[0]; {
			case c.Kind == hal.Message:
				heard[c.Conn] += string(c.Data)
			case c.Kind == hal.Broken && (c.Conn != 0 || !errors.Is(c.Err, hal.ErrProtocol) && !errors.Is(c.Err, errGoodbye)):
				t.Errorf("connection %d broke with %v", c.Conn, c.Err)
			case c.Kind == hal.Broken:
				heard[0] += "broken"
			}
		}
		stream := string(first) + string(second)
		if heard[1] != "hello" || stream == hello && heard[0] != "hello" || strings.HasPrefix(stream, record(kindMessage, "cut")) && heard[0] != "broken" {
			t.Errorf("the connections gave %v", heard)
		}
	})
}

// stranger is the handshake of a peer that says those bytes.
type stranger []byte

func (s stranger) Swap(context.Context, []byte) ([]byte, error) { return s, nil }

// A key says exactly what its import does. A greeting gains its peer no capability, and no packet size that would not work.
func FuzzKeyAndGreeting(f *testing.F) {
	d := Wrap(scripted{}).(*device)
	region, _ := d.Register(make([]byte, 64), hal.ReadWrite)
	f.Add(region.Key)
	f.Add(append(region.Key[:keySize:keySize], 1, 7))
	for _, size := range []uint32{0, 1 << 10, 1 << 31} {
		b, _ := binary.Append(nil, binary.LittleEndian, greeting{greetingVersion, oneSided | hal.CapOrder, size, 5})
		f.Add(b)
	}
	f.Fuzz(func(t *testing.T, b []byte) {
		if r, err := d.Import(t.Context(), b); err == nil {
			key, _ := binary.Append([]byte{keyVersion, byte(r.Access)}, binary.LittleEndian, []uint64{uint64(r.Handle.(*imported).id), r.Size})
			if !bytes.HasPrefix(b, append(key, byte(len(b)-keySize-1))) || r.Size > hal.MaxRegion {
				t.Errorf("it imports %d bytes with the access %v", r.Size, r.Access)
			}
		} else if !errors.Is(err, hal.ErrKey) || bytes.Equal(b, region.Key) {
			t.Error(err)
		}

		var c conn
		if err := d.greet(t.Context(), &c, stranger(b)); err == nil {
			if b[0] != greetingVersion || c.caps&^hal.CapOrder != 0 || c.packetSize > d.bare.MaxSend || c.packetSize*packetWindow < d.info.Limits.Inline {
				t.Errorf("it agrees to packets of %d bytes, and %v", c.packetSize, c.caps.Names())
			}
		} else if !errors.Is(err, hal.ErrProtocol) && !errors.Is(err, hal.ErrUnusable) {
			t.Error(err)
		}
	})
}

package shm

import (
	"bytes"
	"context"
	"errors"
	"testing"
	"unsafe"

	"github.com/doorbell/doorbell/hal"
)

// damaged flips the bits of a mask in b and cuts it, but spares the name of the desk, so that no other is called.
func damaged(b, mask []byte, cut uint8) []byte {
	const desk = unsafe.Offsetof(mappedKey{}.Desk) // as in a hello
	out := append(bytes.Clone(b), mask[min(len(b), len(mask)):]...)
	for i := range min(len(b), len(mask)) {
		if i < int(desk) || i >= int(desk)+len(secret{}) {
			out[i] ^= mask[i]
		}
	}
	return out[:max(0, len(out)-int(cut))]
}

// greeter answers a hello with the same, damaged, and so has a device meet its own offer. It waits for nothing.
type greeter struct {
	mask   []byte
	cut    uint8
	cancel func()
	sound  bool
}

func (g *greeter) Swap(_ context.Context, mine []byte) ([]byte, error) {
	if len(mine) == 0 {
		return nil, hal.ErrClosed
	}
	theirs := damaged(mine, g.mask, g.cut)
	g.sound = len(theirs) >= len(mine) && theirs[0] == mine[0]
	g.cancel()
	return theirs, nil
}

// A damaged key maps nothing without both secrets, and then no more than its region's pages. A hello must be whole and of this version.
func FuzzKeyAndHello(f *testing.F) {
	d, err := open(probe(), false)
	if err != nil {
		f.Fatal(err)
	}
	defer d.Close()
	region, err := d.Alloc(100, hal.ReadOnly)
	if err != nil {
		f.Fatal(err)
	}
	defer region.Free() //nolint:errcheck // other tests check it
	f.Add(make([]byte, len(region.Key)), uint8(0))
	f.Add([]byte{}, uint8(1))
	f.Add([]byte{0x80}, uint8(50))
	f.Fuzz(func(t *testing.T, mask []byte, cut uint8) {
		key, secrets := damaged(region.Key, mask, cut), region.Key[unsafe.Offsetof(mappedKey{}.Desk):unsafe.Sizeof(mappedKey{})]
		if remote, err := d.Import(t.Context(), key); err == nil {
			if m := remote.Mapping; m != nil && (!bytes.Contains(key, secrets) || len(m.Bytes) > pageSize || remote.Access != hal.ReadOnly || !m.Live()) {
				t.Errorf("it maps %d bytes with the access %v", len(m.Bytes), remote.Access)
			}
			remote.Close()
		} else if !errors.Is(err, hal.ErrKey) || bytes.Equal(key, region.Key) {
			t.Error(err)
		}

		ctx, cancel := context.WithCancel(t.Context())
		defer cancel()
		g := &greeter{mask: mask, cut: cut, cancel: cancel}
		if _, err := d.link(ctx, g); err == nil || errors.Is(err, hal.ErrProtocol) == g.sound {
			t.Errorf("the hello gives %v", err)
		}
	})
}

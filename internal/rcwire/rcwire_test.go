package rcwire

import (
	"encoding/hex"
	"errors"
	"testing"

	"github.com/doorbell/doorbell/hal"
)

var (
	address = Address{QP: 0x11, PSN: 0xabcdef, GID: [16]byte{0: 0xfe, 15: 1}, LID: 7, MTU: 1024, ReadsIn: 16, FlushAddr: 0x1000, FlushKey: 0x22}
	key     = Key{Addr: 0x7f0000001000, Size: 4096, RKey: 0x1234, Access: hal.ReadOnly}
)

// Another backend speaks these bytes, so they may change only with the version.
func TestEncoding(t *testing.T) {
	for got, want := range map[string]string{
		hex.EncodeToString(address.Encode()): "01" + "0000001100abcdef" + "fe000000000000000000000000000001" + "000704001000" + "000000000000100000000022" + "00",
		hex.EncodeToString(key.Encode()):     "01" + "00007f0000001000" + "0000000000001000" + "00001234" + "01",
	} {
		if got != want {
			t.Errorf("got %s, want %s", got, want)
		}
	}
}

func FuzzDecode(f *testing.F) {
	f.Add(address.Encode())
	f.Add(key.Encode())
	f.Add(Key{Addr: ^uint64(0), Size: 2}.Encode())
	f.Add(Address{MTU: 1000, ReadsIn: 1}.Encode())
	f.Fuzz(func(t *testing.T, b []byte) {
		if a, err := DecodeAddress(b); err != nil && !errors.Is(err, hal.ErrProtocol) {
			t.Error(err)
		} else if again, _ := DecodeAddress(a.Encode()); err == nil && (again != a || a.MTU%256 != 0) {
			t.Errorf("accepted %+v", a)
		}
		if k, err := DecodeKey(b); err != nil && !errors.Is(err, hal.ErrKey) {
			t.Error(err)
		} else if err == nil && (string(k.Encode()) != string(b) || k.Addr > k.Addr+k.Size) {
			t.Errorf("accepted %+v", k)
		}
	})
}

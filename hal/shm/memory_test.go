package shm

import (
	"bytes"
	"encoding/binary"
	"errors"
	"os"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/testproc"
)

func must[T any](v T, err error) T {
	if err != nil {
		panic(err)
	}
	return v
}

func openDevice(t *testing.T) *device {
	d := must(open(probe(), true))
	t.Cleanup(func() { _ = d.Close() })
	return d
}

func alloc(t *testing.T, d *device, size int, access hal.Access) (*hal.Region, mappedKey) {
	r := must(d.Alloc(size, access))
	t.Cleanup(func() { _ = r.Free() })
	var key mappedKey
	must(binary.Decode(r.Key, binary.LittleEndian, &key))
	return r, key
}

func TestAPeerCannotShrinkOrWriteWhatItMayOnlyRead(t *testing.T) {
	testproc.CheckLeaks(t)
	_, key := alloc(t, openDevice(t), 100, hal.ReadOnly)
	sock, file, err := visit(t.Context(), key.Desk, key.Secret, key.Proof)
	if err != nil {
		t.Fatal(err)
	}
	defer sock.Close()
	defer file.Close()
	_, mapErr := mapMemfd(file, fileSize(100), readWrite)
	_, writeErr := file.WriteAt([]byte{1}, int64(pageSize))
	for what, err := range map[string]error{"shrinking": file.Truncate(0), "a writable mapping": mapErr, "writing": writeErr} {
		if !errors.Is(err, unix.EPERM) {
			t.Errorf("%s gave %v", what, err)
		}
	}
}

func TestAnUnsealedFileIsRefused(t *testing.T) {
	file := os.NewFile(uintptr(must(unix.MemfdCreate("unsealed", unix.MFD_CLOEXEC))), "unsealed")
	defer file.Close()
	if _, err := mapMemfd(file, 0, readWrite); !errors.Is(err, hal.ErrProtocol) {
		t.Errorf("mapping it gave %v", err)
	}
}

func TestTheDeskWantsTheSecretAndShowsTheProof(t *testing.T) {
	testproc.CheckLeaks(t)
	_, key := alloc(t, openDevice(t), 100, hal.ReadWrite)
	for _, pair := range [][2]secret{{newSecret(), key.Proof}, {key.Secret, newSecret()}} {
		if _, _, err := visit(t.Context(), key.Desk, pair[0], pair[1]); !errors.Is(err, hal.ErrKey) {
			t.Errorf("got %v", err)
		}
	}
}

// The new device takes the old one's socket name, which is more than a restart would.
func TestAnOldKeyFindsNothingAtTheSameAddress(t *testing.T) {
	testproc.CheckLeaks(t)
	old, peer := openDevice(t), openDevice(t)
	gone, _ := alloc(t, old, 100, hal.ReadWrite)
	if err := old.Close(); err != nil {
		t.Fatal(err)
	}
	if _, err := peer.Import(t.Context(), gone.Key); !errors.Is(err, hal.ErrKey) {
		t.Errorf("with nobody at the address, the import gave %v", err)
	}
	restarted := openDevice(t)
	restarted.desk.close()
	restarted.desk = must(newDesk(old.desk.name))
	fresh, _ := alloc(t, restarted, 100, hal.ReadWrite)
	if _, err := peer.Import(t.Context(), gone.Key); !errors.Is(err, hal.ErrKey) {
		t.Errorf("after the restart, the import gave %v", err)
	}
	must(peer.Import(t.Context(), fresh.Key)).Close()
}

func TestWithdrawingASparseRegionKeepsItSparse(t *testing.T) {
	d := openDevice(t)
	r, _ := alloc(t, d, 1<<36, hal.ReadWrite)
	copy(r.Bytes[1<<35-2:], "kept")
	if err := d.Deregister(r); err != nil {
		t.Fatal(err)
	}
	if !bytes.HasPrefix(r.Bytes[1<<35-3:], []byte("\x00kept\x00")) {
		t.Error("the bytes were lost")
	}
}

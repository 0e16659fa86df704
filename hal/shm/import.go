package shm

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"net"
	"runtime"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/hal/soft"
)

var (
	errWithdrawn = fmt.Errorf("%w: the region has been withdrawn", hal.ErrKey)
	errGone      = fmt.Errorf("%w: its process has ended or hung up", hal.ErrPeerLost)
	errReleased  = fmt.Errorf("remote region: %w", hal.ErrClosed)
)

// imported is a peer's region, mapped here.
type imported struct {
	mu       sync.Mutex
	mem      []byte
	err      error // why this side gave it up
	unmapped bool
}

func (d *device) importMapped(ctx context.Context, encoded []byte) (*hal.Remote, error) {
	var key mappedKey
	n, err := binary.Decode(encoded, binary.LittleEndian, &key)
	if err != nil {
		return nil, fmt.Errorf("%w: these %d bytes are no shm key", hal.ErrKey, len(encoded))
	}
	remote, err := soft.Import(encoded[n:])
	if err != nil {
		return nil, err
	}
	sock, file, err := visit(ctx, key.Desk, key.Secret, key.Proof)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	prot := readWrite
	if remote.Access == hal.ReadOnly {
		prot = unix.PROT_READ
	}
	mem, err := mapMemfd(file, fileSize(int(remote.Size)), prot)
	if err != nil {
		_ = sock.Close()
		if errors.Is(err, hal.ErrProtocol) || errors.Is(err, unix.EPERM) {
			return nil, fmt.Errorf("%w: it does not fit its region: %v", hal.ErrKey, err)
		}
		return nil, err
	}
	im := &imported{mem: mem}
	o := d.watch(key.Desk, sock, im)
	m := &hal.Mapping{
		Bytes: mem[pageSize:][:remote.Size:remote.Size], Generation: generation(mem), Want: live,
		Fence: !d.membarrier || !key.Membarrier, Err: im.reason,
	}
	// Other goroutines may be in the middle of an access when the import is closed,
	// so its addresses are given back only when nobody can hold them.
	runtime.AddCleanup(m, func(im *imported) { o.forget(im); im.unmap() }, im)
	remote.Mapping, remote.Release = m, func() {
		o.forget(im)
		im.retire(errReleased, len(mem))
	}
	return remote, nil
}

// retire ends the mapping for err, by blanking its first n bytes.
func (im *imported) retire(err error, n int) {
	im.mu.Lock()
	defer im.mu.Unlock()
	if im.unmapped {
		return
	}
	if generation(im.mem).Load() == live || n == len(im.mem) {
		im.err = err
	}
	_ = blank(im.mem[:n]) // at worst the kernel is out of mappings, and the region stays mapped
}

func (im *imported) unmap() {
	im.mu.Lock()
	defer im.mu.Unlock()
	im.unmapped = true
	unmap(im.mem)
}

func (im *imported) reason() error {
	im.mu.Lock()
	defer im.mu.Unlock()
	if im.err != nil {
		return im.err
	}
	return errWithdrawn
}

// owner is a device whose regions are mapped here. One socket to it, kept from
// the first import until the last is closed, shows when it ends.
type owner struct {
	device  *device
	desk    secret
	sock    *net.UnixConn
	imports map[*imported]struct{} // guarded by device.mu
}

// watch ties im to its owner's life, and takes over sock.
func (d *device) watch(desk secret, sock *net.UnixConn, im *imported) *owner {
	d.mu.Lock()
	defer d.mu.Unlock()
	o := d.owners[desk]
	if o != nil {
		_ = sock.Close()
		o.imports[im] = struct{}{}
		return o
	}
	o = &owner{device: d, desk: desk, sock: sock, imports: map[*imported]struct{}{im: {}}}
	if d.closed {
		_ = sock.Close()
		im.retire(errDeviceClosed, pageSize)
		return o
	}
	d.owners[desk] = o
	d.watchers.Go(func() {
		_, _ = sock.Read(make([]byte, 1))
		o.lose(errGone)
	})
	return o
}

// lose fails every import. It blanks only their headers, so a plain slice of a
// dead peer's region keeps the last bytes that it had.
func (o *owner) lose(err error) {
	o.device.mu.Lock()
	imports := slices.Collect(maps.Keys(o.imports))
	clear(o.imports)
	o.hangUp()
	o.device.mu.Unlock()
	for _, im := range imports {
		im.retire(err, pageSize)
	}
}

func (o *owner) forget(im *imported) {
	o.device.mu.Lock()
	defer o.device.mu.Unlock()
	if delete(o.imports, im); len(o.imports) == 0 {
		o.hangUp()
	}
}

func (o *owner) hangUp() {
	if o.device.owners[o.desk] == o {
		delete(o.device.owners, o.desk)
	}
	_ = o.sock.Close()
}

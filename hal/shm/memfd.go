package shm

import (
	"errors"
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/doorbell/doorbell/hal"
)

// sizeSeals keep a memfd at its size. A peer could otherwise shrink it, and
// raise SIGBUS in everybody who has it mapped.
const sizeSeals = unix.F_SEAL_SHRINK | unix.F_SEAL_GROW

const readWrite = unix.PROT_READ | unix.PROT_WRITE

var pageSize = os.Getpagesize()

func roundUp(n, to int) int { return (n + to - 1) / to * to }

// newMemfd returns a memfd of a sealed size. Its pages are allocated as they are touched.
func newMemfd(label string, size int) (*os.File, error) {
	fd, err := unix.MemfdCreate("doorbell-"+label, unix.MFD_CLOEXEC|unix.MFD_ALLOW_SEALING)
	if err != nil {
		return nil, os.NewSyscallError("memfd_create", err)
	}
	file := os.NewFile(uintptr(fd), "memfd")
	if err = file.Truncate(int64(size)); err == nil {
		err = seal(file, sizeSeals)
	}
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return file, nil
}

func seal(file *os.File, seals int) error {
	_, err := unix.FcntlInt(file.Fd(), unix.F_ADD_SEALS, seals)
	return os.NewSyscallError("sealing a memfd", err)
}

// mapMemfd maps a memfd, having checked that it will stay size bytes long.
func mapMemfd(file *os.File, size, prot int) ([]byte, error) {
	seals, err := unix.FcntlInt(file.Fd(), unix.F_GET_SEALS, 0)
	if err != nil || seals&sizeSeals != sizeSeals {
		return nil, fmt.Errorf("%w: it passed a file whose size is not sealed", hal.ErrProtocol)
	}
	info, err := file.Stat()
	if err != nil {
		return nil, err
	}
	if info.Size() != int64(size) {
		return nil, fmt.Errorf("%w: it passed %d bytes of memory for %d", hal.ErrProtocol, info.Size(), size)
	}
	return mmap(int(file.Fd()), nil, size, prot, unix.MAP_SHARED)
}

func mmap(fd int, at unsafe.Pointer, size, prot, flags int) ([]byte, error) {
	p, err := unix.MmapPtr(fd, 0, at, uintptr(size), prot, flags)
	if err != nil {
		return nil, fmt.Errorf("mapping %d bytes: %w", size, err)
	}
	return unsafe.Slice((*byte)(p), size), nil
}

const anonymous = unix.MAP_PRIVATE | unix.MAP_ANONYMOUS | unix.MAP_NORESERVE

// blank replaces mapped pages with private zero pages, in one step.
func blank(mem []byte) error {
	_, err := mmap(-1, unsafe.Pointer(&mem[0]), len(mem), readWrite, anonymous|unix.MAP_FIXED)
	return err
}

// unmap cannot fail on what mmap returned.
func unmap(mem []byte) { _ = unix.MunmapPtr(unsafe.Pointer(&mem[0]), uintptr(len(mem))) }

// detach moves the bytes of mem, a mapping of all of file, to private pages at
// the same address. It skips holes, so a sparse region stays sparse.
func detach(mem []byte, file *os.File) error {
	fresh, err := mmap(-1, nil, len(mem), readWrite, anonymous)
	if err != nil {
		return err
	}
	for end := int64(0); err == nil; {
		var start int64
		if start, err = file.Seek(end, unix.SEEK_DATA); err == nil {
			if end, err = file.Seek(start, unix.SEEK_HOLE); err == nil {
				copy(fresh[start:end], mem[start:end])
			}
		}
	}
	if errors.Is(err, unix.ENXIO) { // no data beyond end
		n := uintptr(len(mem))
		_, err = unix.MremapPtr(unsafe.Pointer(&fresh[0]), n, unsafe.Pointer(&mem[0]), n, unix.MREMAP_MAYMOVE|unix.MREMAP_FIXED)
	}
	if err != nil {
		unmap(fresh)
		return fmt.Errorf("moving %d bytes to fresh pages: %w", len(mem), err)
	}
	return nil
}

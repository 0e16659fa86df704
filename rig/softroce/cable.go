package main

import (
	"bufio"
	"encoding/binary"
	"io"
	"os"

	"golang.org/x/sys/unix"
)

// cableFrames is how many frames the cable holds for a guest that is not reading.
const cableFrames = 4096

// newCable returns a socket for each of two guests, and carries Ethernet frames
// between them until they are closed. Like a real cable it drops what one end does
// not take. Holding the sender up instead would hang its kernel's queue pairs.
func newCable() (plugs [2]*os.File, err error) {
	var ends [2]*os.File
	for i := range ends {
		fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return plugs, os.NewSyscallError("socketpair", err)
		}
		ends[i], plugs[i] = os.NewFile(uintptr(fds[0]), "cable"), os.NewFile(uintptr(fds[1]), "plug")
	}
	go carry(ends[0], ends[1])
	go carry(ends[1], ends[0])
	return plugs, nil
}

// carry reads QEMU's framing: a big-endian length of 32 bits, then the frame.
func carry(from io.Reader, to io.Writer) {
	frames := make(chan []byte, cableFrames)
	defer close(frames)
	go func() {
		out := bufio.NewWriterSize(to, 1<<16)
		for frame := range frames {
			if _, _ = out.Write(frame); len(frames) == 0 {
				_ = out.Flush() // the guest may have gone
			}
		}
	}()
	for in := bufio.NewReaderSize(from, 1<<16); ; {
		header, err := in.Peek(4)
		if err != nil {
			return
		}
		frame := make([]byte, 4+binary.BigEndian.Uint32(header))
		if _, err := io.ReadFull(in, frame); err != nil {
			return
		}
		select {
		case frames <- frame:
		default:
		}
	}
}

package ibv

// #include "shim.h"
import "C"

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"
)

// watcher is a goroutine that sleeps in Go's poller on one of the library's descriptors.
type watcher struct {
	file *os.File
	done chan struct{}
}

// watch calls take, when fd is readable, until it fails for want of an event.
func watch(fd C.int, take func() bool) (*watcher, error) {
	// The copy is Go's to close. It shares the flag with the library's own.
	dup, err := unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("dup", err)
	}
	if err := unix.SetNonblock(dup, true); err != nil {
		return nil, errors.Join(err, unix.Close(dup))
	}
	w := &watcher{os.NewFile(uintptr(dup), "rdma events"), make(chan struct{})}
	raw, err := w.file.SyscallConn()
	if err != nil {
		return nil, errors.Join(err, w.file.Close())
	}
	go func() {
		defer close(w.done)
		_ = raw.Read(func(uintptr) bool { // until the file is closed
			for take() {
			}
			return false
		})
	}()
	return w, nil
}

func (w *watcher) stop() {
	_ = w.file.Close() // it was only read
	<-w.done
}

// EventKind is what an asynchronous event means for a device's users.
type EventKind int

// Events of other kinds need no action.
const (
	QueuePairFailed EventKind = iota // Event.Number is its number
	PortDown                         // Event.Number is the port
	PortUp
	DeviceFailed // or a queue that many connections share
)

// Event is an asynchronous event.
type Event struct {
	Kind   EventKind
	Number uint32
	Text   string
}

// Watch calls handle, on a goroutine, for each asynchronous event until Close.
func (c *Context) Watch(handle func(Event)) (err error) {
	c.events, err = watch(c.context.async_fd, func() bool {
		var raw C.struct_db_async_event
		var number C.uint32_t
		if C.db_take_async(c.context, &raw, &number) != 0 {
			return false
		}
		e := Event{Number: uint32(raw.element), Text: C.GoString(C.db_event_type_str(raw.event_type))}
		switch raw.event_type {
		case C.DB_EVENT_QP_FATAL, C.DB_EVENT_QP_REQ_ERR, C.DB_EVENT_QP_ACCESS_ERR:
			e.Kind, e.Number = QueuePairFailed, uint32(number)
		case C.DB_EVENT_PORT_ERR:
			e.Kind = PortDown
		case C.DB_EVENT_PORT_ACTIVE:
			e.Kind = PortUp
		case C.DB_EVENT_DEVICE_FATAL, C.DB_EVENT_CQ_ERR, C.DB_EVENT_SRQ_ERR:
			e.Kind = DeviceFailed
		default:
			return true
		}
		handle(e)
		return true
	})
	return err
}

package main

import (
	"bytes"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

var le = binary.LittleEndian

// The one method that is served is INVOKE_WRITE, which wraps the commands of the older
// interface. libibverbs falls back to it when another is not supported. These are its attributes.
const (
	coreIn, coreOut, commandNumber = 0, 1, 2
	driverIn, driverOut            = 0x1000, 0x1001

	extended = 1 << 31 // in a command's number
)

type attribute struct {
	ID, Length, Flags, _ uint16
	Data                 uint64 // the address, or an input of up to 8 bytes
}

// command is one call on a context. Each input and output has a part for the RDMA core, and one for EFA's driver.
type command struct {
	*caller
	*context
	attributes map[uint16]attribute
	extended   bool
}

func (m *model) serve(c *caller) error {
	context, err := m.contextOf(c)
	if err != nil {
		return err
	}
	var header struct {
		_, Object, Method, Count uint16
		_                        [16]byte
	}
	if err := readValue(process(c.thread), c.value, &header); err != nil {
		return err
	}
	if header.Object != 0 || header.Method != 0 {
		return unix.EPROTONOSUPPORT
	}
	attributes := make([]attribute, header.Count)
	if err := readValue(process(c.thread), c.value+uint64(binary.Size(header)), attributes); err != nil {
		return err
	}
	cmd := command{caller: c, context: context, attributes: make(map[uint16]attribute)}
	for _, a := range attributes {
		cmd.attributes[a.ID] = a
	}
	if len(attributes) == 1 {
		return unix.ENOSPC // which is how the library learns that the method exists
	}
	number := cmd.attributes[commandNumber].Data
	cmd.extended = number&extended != 0
	if handler := commands[number&^extended]; handler != nil {
		return handler(&cmd)
	}
	return unix.EOPNOTSUPP
}

func readValue(p process, address uint64, v any) error {
	b := make([]byte, binary.Size(v))
	if err := p.read(b, address); err != nil {
		return err
	}
	_, err := binary.Decode(b, le, v)
	return err
}

// in decodes an input, from an offset. What the library's version leaves out is zero.
func (c *command) in(id uint16, offset int, v any) {
	a := c.attributes[id]
	b := le.AppendUint64(nil, a.Data)[:min(a.Length, 8)]
	if a.Length > 8 {
		b = make([]byte, a.Length)
		_ = process(c.thread).read(b, a.Data) // zeros are refused
	}
	_, _ = binary.Decode(append(b, make([]byte, offset+binary.Size(v))...)[offset:], le, v) // there is room
}

// request decodes the core's input. In the older form it starts with where the answer goes.
func (c *command) request(v any) {
	if c.extended || c.attributes[coreOut].Length == 0 {
		c.in(coreIn, 0, v)
	} else {
		c.in(coreIn, 8, v)
	}
}

// out writes as much of the values as the library has room for, and then zeros.
func (c *command) out(id uint16, values ...any) error {
	a := c.attributes[id]
	var b []byte
	for _, v := range values {
		b, _ = binary.Append(b, le, v) // their sizes are fixed
	}
	return process(c.thread).write(append(b, make([]byte, a.Length)...)[:a.Length], a.Data)
}

// answer writes the core's output. The extended form adds its own length.
func (c *command) answer(v any) error {
	return c.out(coreOut, v, uint32(0), uint32(c.attributes[coreOut].Length))
}

// context is one open device file.
type context struct {
	*model
	device  *device
	process process
	file    int // a memfd, which stands in for the device file so that mmap works
	id      fileID
	mapped  [2]int64 // how much of each zone of it has been given out
	async   *pipe

	objects map[uint32]object // by handle
	handles uint32
}

// object is what a handle names. One that others use cannot be destroyed.
type object interface {
	destroy()
	busy() bool
}

// The file's zones. Keeping send queues' doorbells apart lets a test find them.
const (
	otherZone = iota
	sendDoorbellZone
	zoneSize = 1 << 40
)

// contextOf swaps a device file for a memfd at its first call.
func (m *model) contextOf(c *caller) (*context, error) {
	path := c.path(int(c.fd))
	if known := m.contexts[idOf(path)]; known != nil {
		return known, nil
	}
	var index int
	name, _ := os.Readlink(path) // or else it matches nothing
	if _, err := fmt.Sscanf(name, deviceFolder+"/uverbs%d", &index); err != nil || index >= len(m.devices) {
		return nil, unix.ENOTTY
	}
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", c.thread))
	x := &context{model: m, device: m.devices[index], objects: make(map[uint32]object)}
	if _, rest, _ := bytes.Cut(status, []byte("\nTgid:")); err == nil {
		_, err = fmt.Sscan(string(rest), &x.process)
	}
	if err != nil {
		return nil, err
	}
	if x.file, err = unix.MemfdCreate("efa", unix.MFD_CLOEXEC); err != nil {
		return nil, err
	}
	if err = unix.Ftruncate(x.file, 2*zoneSize); err == nil {
		_, err = c.give(x.file, int(c.fd))
	}
	if err != nil {
		return nil, errors.Join(err, unix.Close(x.file))
	}
	x.id = idOf(ownPath(x.file))
	m.contexts[x.id] = x
	return x, nil
}

// close destroys what is left, the newest first, as the kernel does when the file is closed.
func (x *context) close() {
	for _, handle := range slices.Backward(slices.Sorted(maps.Keys(x.objects))) {
		x.objects[handle].destroy()
	}
	delete(x.contexts, x.id)
	_ = unix.Close(x.file) // nothing is written back
}

func (x *context) add(o object) uint32 {
	x.handles++
	x.objects[x.handles] = o
	return x.handles
}

// find returns the object with that handle, if it is of that type.
func find[T object](x *context, handle uint32) (T, error) {
	o, ok := x.objects[handle].(T)
	if !ok {
		return o, unix.EINVAL
	}
	return o, nil
}

// destroyer returns the command that destroys an object of that type.
func destroyer[T object](c *command) error {
	var handle uint32
	c.request(&handle)
	o, err := find[T](c.context, handle)
	if err != nil {
		return err
	} else if o.busy() {
		return unix.EBUSY
	}
	o.destroy()
	delete(c.objects, handle)
	if cq, ok := any(o).(*completionQueue); ok {
		return c.out(coreOut, cq.reported)
	}
	return c.out(coreOut)
}

// shared is memory that the model and the library both map. Its key is its offset in the file.
type shared struct {
	bytes []byte
	key   uint64
	file  int
}

func (x *context) share(zone, size int) shared {
	size = (max(size, 1) + os.Getpagesize() - 1) &^ (os.Getpagesize() - 1)
	offset := int64(zone)*zoneSize + x.mapped[zone]
	x.mapped[zone] += int64(size)
	mem, err := unix.Mmap(x.file, offset, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_SHARED)
	if err != nil {
		fatal("mapping a queue: %v", err)
	}
	return shared{mem, uint64(offset), x.file}
}

func (s shared) free() {
	if s.bytes != nil {
		_ = unix.Munmap(s.bytes)                                                                                          // it is mapped
		_ = unix.Fallocate(s.file, unix.FALLOC_FL_PUNCH_HOLE|unix.FALLOC_FL_KEEP_SIZE, int64(s.key), int64(len(s.bytes))) // or else it stays until the end
	}
}

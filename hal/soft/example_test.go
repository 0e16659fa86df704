package soft_test

import (
	"context"
	"fmt"
	"slices"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/hal/soft"
)

// loop is a device that can only send, and whose sends come back to it. It is its own port and handshake.
type loop struct {
	soft.NoRegions
	cq hal.CQ
}

func (*loop) Info() hal.DeviceInfo {
	return hal.DeviceInfo{Native: hal.CapOrder, Limits: hal.Limits{Inline: 4096, MaxSend: 4096}}
}
func (l *loop) NewPort(hal.Bell) (hal.Port, error)                   { return l, nil }
func (*loop) Swap(_ context.Context, mine []byte) ([]byte, error)    { return mine, nil }
func (*loop) Connect(context.Context, hal.Conn, hal.Handshake) error { return nil }
func (l *loop) Poll(out []hal.Completion) int                        { return l.cq.Drain(out) }
func (l *loop) Arm() bool                                            { return l.cq.Len() == 0 }
func (*loop) Cancel(hal.Conn, uint64)                                {}
func (l *loop) Disconnect(conn hal.Conn)                             { l.cq.Forget(conn) }
func (*loop) Close() error                                           { return nil }

func (l *loop) Post(batch []hal.Descriptor) int {
	for _, d := range batch {
		l.cq.Push(hal.Completion{Kind: hal.Message, Conn: d.Conn, Imm: d.Imm, Data: slices.Clone(d.Data)})
		l.cq.Finish(new(d.Ticket()), 0, nil)
	}
	return len(batch)
}

// A wire that only sends gains regions and puts. Errors are left unchecked here, for brevity.
func Example() {
	ctx, wire := context.Background(), new(loop)
	device := soft.Wrap(wire)
	defer device.Close()
	port, _ := device.NewPort(hal.NewBell())
	defer port.Close()
	_ = port.Connect(ctx, 0, wire)

	region, _ := device.Register(make([]byte, 5), hal.ReadWrite)
	remote, _ := device.Import(ctx, region.Key)
	port.Post([]hal.Descriptor{{Op: hal.OpPut, Flags: hal.SignalRemote, Remote: remote, Data: []byte("hello")}})
	out := make([]hal.Completion, 1)
	for port.Poll(out) == 0 {
	}
	fmt.Println(string(region.Bytes), out[0].Err)
	// Output: hello <nil>
}

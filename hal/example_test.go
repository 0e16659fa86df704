package hal_test

import (
	"context"
	"fmt"

	"github.com/doorbell/doorbell/hal"
	_ "github.com/doorbell/doorbell/hal/shm"
)

// pipe is one end of a Handshake within a process.
type pipe struct{ out, in chan []byte }

func (p pipe) Swap(_ context.Context, mine []byte) ([]byte, error) {
	p.out <- mine
	return <-p.in, nil
}

// A port connects to itself, and sends. Errors are left unchecked here, for brevity.
func Example() {
	driver, _ := hal.Lookup("shm")
	device, _ := driver.Open("shm", nil)
	defer device.Close()
	bell := hal.NewBell()
	port, _ := device.NewPort(bell)
	defer port.Close()

	ctx, a, b, far := context.Background(), make(chan []byte, 1), make(chan []byte, 1), make(chan error)
	go func() { far <- port.Connect(ctx, 1, pipe{b, a}) }()
	fmt.Println(port.Connect(ctx, 0, pipe{a, b}), <-far)

	port.Post([]hal.Descriptor{{Op: hal.OpSend, Conn: 0, Imm: 7, Data: []byte("hello")}})
	out := make([]hal.Completion, 1)
	for port.Poll(out) == 0 {
		if port.Arm() {
			<-bell
		}
	}
	fmt.Println(out[0].Conn, out[0].Imm, string(out[0].Data))
	// Output:
	// <nil> <nil>
	// 1 7 hello
}

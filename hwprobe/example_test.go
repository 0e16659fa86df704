package hwprobe_test

import (
	"fmt"
	"os"

	"github.com/doorbell/doorbell/hwprobe"
)

// A vendor's program imports its driver, and ends with os.Exit(hwprobe.Main()).
func Example() {
	defer func(args []string) { os.Args = args }(os.Args)
	os.Args = []string{"hwprobe", "show", "shm"}
	fmt.Println("exit code", hwprobe.Main())
	// Output:
	// shm
	// backend shm
	//   usable  yes
	//   native  send, order, put, get, atomics, coherent-atomics, events, mapping
	//   limits  inline=32768, max_send=32768
	// exit code 0
}

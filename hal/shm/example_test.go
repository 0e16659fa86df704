package shm_test

import (
	"context"
	"fmt"

	"github.com/doorbell/doorbell/hal"
	_ "github.com/doorbell/doorbell/hal/shm"
)

// Errors are left unchecked here, for brevity.
func Example() {
	driver, _ := hal.Lookup("shm")
	device, _ := driver.Open("shm", nil)
	defer device.Close()
	region, _ := device.Alloc(5, hal.ReadWrite)

	remote, _ := device.Import(context.Background(), region.Key)
	defer remote.Close()
	copy(remote.Mapping.Bytes, "hello")
	fmt.Println(string(region.Bytes), remote.Mapping.Live())
	_ = region.Free()
	fmt.Println(remote.Mapping.Live())
	// Output:
	// hello true
	// false
}

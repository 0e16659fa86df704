package haltest_test

import (
	"context"
	"fmt"

	"github.com/doorbell/doorbell"
	_ "github.com/doorbell/doorbell/hal/haltest"
)

// A program runs under chaos, on a device that can do no atomics. Errors are left unchecked here, for brevity.
func Example() {
	ctx := context.Background()
	job, _ := doorbell.Join(ctx, doorbell.WithBackend("chaos"),
		doorbell.WithOption("chaos_seed", "7"), doorbell.WithOption("chaos_without", "atomics"))
	defer job.Close()
	win, _ := job.NewWindow(ctx, 8)
	_, _ = win.FetchAdd(ctx, 0, 0, 42)
	sum, _ := win.FetchAdd(ctx, 0, 0, 0)
	route, _ := job.Route(0)
	fmt.Println(sum, "over", route.Device)
	// Output: 42 over shm-seed-7
}

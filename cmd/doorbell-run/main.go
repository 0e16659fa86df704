// Doorbell-run starts the ranks of a job on this host:
//
//	doorbell-run -n N PROGRAM [ARG...]
package main

import (
	"os"

	"github.com/doorbell/doorbell/internal/launch"
)

func main() { os.Exit(launch.Main()) }

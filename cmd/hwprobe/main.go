// Hwprobe inspects, checks and times the devices that doorbell can use.
package main

import (
	"os"

	"github.com/doorbell/doorbell/hwprobe"
)

func main() { os.Exit(hwprobe.Main()) }

// Package examples holds whole programs, each in a folder of its own. Run one with
//
//	doorbell-run -n 4 go run ./examples/hello
package examples

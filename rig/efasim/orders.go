package main

import (
	"bufio"
	"cmp"
	"errors"
	"fmt"
	"io"
	"net"
	"strings"
	"time"
)

// ordersPath is on the model's own /dev, so only the programs within it can reach it.
const ordersPath = "/dev/.efasim"

// order has the model around this process make or mend a fault, and waits until it has.
func order(words []string) error {
	c, err := net.Dial("unix", ordersPath)
	if err != nil {
		return fmt.Errorf("%s works only within efasim: %w", words[0], err)
	}
	defer c.Close()
	fmt.Fprintln(c, strings.Join(words, " "))
	complaint, err := io.ReadAll(c)
	if len(complaint) > 0 {
		return errors.New(string(complaint))
	}
	return err
}

func (m *model) serveOrders() {
	for {
		c, err := m.orders.Accept()
		if err != nil {
			fatal("waiting for orders: %v", err)
		}
		go func() {
			defer c.Close()
			line, _ := bufio.NewReader(c).ReadString('\n') // what is cut short names no device
			if verb, name, _ := strings.Cut(strings.TrimSpace(line), " "); !m.obey(verb, name) {
				fmt.Fprintf(c, "there is no device %q", name)
			}
		}()
	}
}

// deviceFatal is the type of an asynchronous event, which follows 8 bytes that name its object.
const deviceFatal = 8

func (m *model) obey(verb, name string) (found bool) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.step(time.Now()) // what was posted before the order meets the network as it was
	for i, d := range m.devices {
		if !strings.EqualFold(nameOf(i), cmp.Or(name, nameOf(i))) {
			continue
		}
		found, d.cut = true, verb != "heal"
		for _, x := range m.contexts {
			if verb == "fail" && x.device == d && x.async != nil {
				x.async.send([]byte{8: deviceFatal, 15: 0})
			}
		}
	}
	return found
}

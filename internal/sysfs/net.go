package sysfs

import (
	"path/filepath"
	"strings"
)

const netClass = "class/net"

// Interface is a network interface.
type Interface struct {
	Name, MAC          string
	State              string // "active" or "down", as a port's is
	MTU                *int
	RateGbps           *float64
	RxQueues, TxQueues *int
	Card               Card
	Counters           Counters
}

// Interfaces lists those of a saved tree. This host's are better asked of netlink, since /sys shows the
// network namespace of whoever mounted it.
func Interfaces(root string) (all []Interface) {
	for _, name := range folders(root, netClass) {
		dir := filepath.Join(root, netClass, name)
		i := Interface{Name: name, MAC: read(dir, "address"), MTU: number(dir, "mtu"), RateGbps: InterfaceRate(root, name), Card: cardAt(filepath.Join(dir, "device"))}
		switch read(dir, "operstate") {
		case "":
		case "up", "unknown": // which is what loopback says
			i.State = "active"
		default:
			i.State = "down"
		}
		if queues := strings.Join(names(dir, "queues"), " "); queues != "" {
			i.RxQueues, i.TxQueues = new(strings.Count(queues, "rx-")), new(strings.Count(queues, "tx-"))
		}
		i.Counters = InterfaceCounters(func(name string) *uint64 { return count(dir, "statistics/"+name) })
		all = append(all, i)
	}
	return all
}

// InterfaceRate returns a network interface's speed in Gb/s, or nil.
func InterfaceRate(root, name string) *float64 {
	if mbps := number(filepath.Join(root, netClass, name), "speed"); mbps != nil && *mbps > 0 {
		return new(float64(*mbps) / 1000)
	}
	return nil
}

package hwprobe

import (
	"time"

	"github.com/doorbell/doorbell/internal/sysfs"
)

// portName names a port. An interface may have the name of an RDMA device.
type portName struct {
	Device string `json:"device"`
	Kind   string `json:"kind"` // "rdma" or "net"
	Port   int    `json:"port"`
}

// reading is the counters of some ports at one time.
type reading struct {
	at       time.Time
	ports    []portName
	counters map[portName]sysfs.Counters
}

// ports names those of a device that have counters.
func (d *device) ports() (ports []portName) {
	if d.link != nil {
		return []portName{{d.name, "net", 1}}
	} else if d.rdma != nil {
		for _, p := range d.rdma.Ports {
			ports = append(ports, portName{d.name, "rdma", p.Number})
		}
	}
	return ports
}

// read takes the counters anew. Those of a device that has gone are unknown.
func (inv *inventory) read(devices []*device) (reading, error) {
	r := reading{at: time.Now(), counters: make(map[portName]sysfs.Counters)}
	links, err := interfaces(inv.tree)
	for _, l := range links {
		r.counters[portName{l.Name, "net", 1}] = l.Counters
	}
	for _, d := range devices {
		for i, name := range d.ports() {
			if r.ports = append(r.ports, name); d.rdma != nil {
				r.counters[name] = d.rdma.Ports[i].Counters()
			}
		}
	}
	return r, err
}

// rise returns by how much a counter has risen. That is unknown if it has been reset.
func rise(before, after *uint64) *uint64 {
	if before == nil || after == nil || *after < *before {
		return nil
	}
	return new(*after - *before)
}

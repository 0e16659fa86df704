// Package sysfs reads what the kernel says of RDMA devices, from /sys or a saved
// copy. Whatever cannot be read is unknown, never an error or a zero.
package sysfs

import (
	"cmp"
	"math/big"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/doorbell/doorbell/hal"
)

// RDMADevice is one entry of class/infiniband.
type RDMADevice struct {
	Name     string
	EFA      bool
	IWARP    bool
	Software bool // the kernel plays the NIC, on a plain interface
	Near     bool // some of its CPUs are this process's
	Ports    []RDMAPort
}

// RDMAPort is a physical port.
type RDMAPort struct {
	Number    int
	State     string // in lower case
	LinkLayer string // "InfiniBand" or "Ethernet"
	RateGbps  *float64
	RNR       *uint64 // how often a message found no receive buffer, at either end
	GIDs      []GID   // the entries in use
}

// GID is an entry of a port's address table.
type GID struct {
	Index   int
	Address netip.Addr
	RoCEv2  bool
}

// RDMADevices lists the devices under root, by name.
func RDMADevices(root string) (devices []RDMADevice) {
	class := filepath.Join(root, "class/infiniband")
	entries, _ := os.ReadDir(class) // a host without RDMA has no such folder
	for _, e := range entries {
		dir := filepath.Join(class, e.Name())
		// Amazon's vendor id, and the ids of its EFA generations.
		d := RDMADevice{Name: e.Name(), EFA: strings.HasPrefix(read(dir, "device/modalias"), "pci:v00001D0Fd0000EFA") ||
			read(dir, "device/vendor") == "0x1d0f" && strings.HasPrefix(read(dir, "device/device"), "0xefa")}
		d.Software = read(dir, "parent") != ""
		d.IWARP, d.Near = strings.HasSuffix(read(dir, "node_type"), "RNIC") && !d.EFA, near(read(dir, "device/local_cpus"))
		for _, n := range numbered(filepath.Join(dir, "ports")) {
			d.Ports = append(d.Ports, readPort(filepath.Join(dir, "ports", strconv.Itoa(n)), n))
		}
		devices = append(devices, d)
	}
	return devices
}

func readPort(dir string, number int) RDMAPort {
	_, state, _ := strings.Cut(read(dir, "state"), ": ") // as in "4: ACTIVE"
	p := RDMAPort{Number: number, State: strings.ToLower(state), LinkLayer: read(dir, "link_layer")}
	rate, _, _ := strings.Cut(read(dir, "rate"), " ") // as in "400 Gb/sec (4X NDR)"
	if gbps, err := strconv.ParseFloat(rate, 64); err == nil && gbps >= 0 && gbps < 1e9 {
		p.RateGbps = &gbps
	}
	// The names that rxe and mlx5 give it.
	for _, name := range []string{"send_rnr_err", "rcvd_rnr_err", "out_of_buffer", "rnr_nak_retry_err"} {
		if n, err := strconv.ParseUint(read(dir, "hw_counters/"+name), 10, 64); err == nil {
			p.RNR = cmp.Or(p.RNR, new(uint64))
			*p.RNR += n
		}
	}
	for _, i := range numbered(filepath.Join(dir, "gids")) {
		name := strconv.Itoa(i)
		address, err := netip.ParseAddr(read(dir, "gids/"+name))
		if b := address.As16(); err == nil && [8]byte(b[8:]) != [8]byte{} { // a prefix alone is an empty entry
			p.GIDs = append(p.GIDs, GID{i, address, read(dir, "gid_attrs/types/"+name) == "RoCE v2"})
		}
	}
	return p
}

// BestGID returns the entry to use: the first, except on Ethernet. There RoCE v2
// comes before v1, which cannot be routed, and then IPv4, global IPv6 and link-local.
func (p RDMAPort) BestGID() (GID, bool) {
	if len(p.GIDs) == 0 {
		return GID{}, false
	}
	rank := func(g GID) (r int) {
		if p.LinkLayer == "InfiniBand" {
			return 0
		}
		if !g.RoCEv2 {
			r += 4
		}
		if g.Address.IsLinkLocalUnicast() {
			r += 2
		}
		if !g.Address.Is4In6() {
			r++
		}
		return r
	}
	return slices.MinFunc(p.GIDs, func(a, b GID) int { return cmp.Compare(rank(a), rank(b)) }), true
}

// Backend returns the name of the backend that drives such a device.
func (d RDMADevice) Backend() string {
	if d.EFA {
		return "efa"
	}
	return "verbs"
}

// Info returns what sysfs knows of a hal.DeviceInfo.
func (d RDMADevice) Info() hal.DeviceInfo {
	info := hal.DeviceInfo{Name: d.Name}
	for _, p := range d.Ports {
		port := hal.PortInfo{Number: p.Number, State: p.State, RateGbps: p.RateGbps, RNR: p.RNR}
		if gid, ok := p.BestGID(); ok {
			port.GIDIndex = &gid.Index
		}
		info.Ports = append(info.Ports, port)
	}
	return info
}

// InterfaceRate returns a network interface's speed in Gb/s, or nil.
func InterfaceRate(root, name string) *float64 {
	if mbps, _ := strconv.Atoi(read(filepath.Join(root, "class/net", name), "speed")); mbps > 0 {
		return new(float64(mbps) / 1000)
	}
	return nil
}

// near takes a mask of CPUs: groups of hexadecimal digits, the highest first.
func near(mask string) bool {
	var allowed unix.CPUSet
	cpus, ok := new(big.Int).SetString(strings.ReplaceAll(mask, ",", ""), 16)
	if !ok || unix.SchedGetaffinity(0, &allowed) != nil {
		return false
	}
	for cpu := range cpus.BitLen() {
		if cpus.Bit(cpu) != 0 && allowed.IsSet(cpu) {
			return true
		}
	}
	return false
}

func read(dir, name string) string {
	b, _ := os.ReadFile(filepath.Join(dir, name))
	return strings.TrimSpace(string(b))
}

// numbered returns the numbers that name a folder's entries, in order.
func numbered(dir string) (numbers []int) {
	entries, _ := os.ReadDir(dir)
	for _, e := range entries {
		if n, err := strconv.Atoi(e.Name()); err == nil {
			numbers = append(numbers, n)
		}
	}
	slices.Sort(numbers)
	return numbers
}

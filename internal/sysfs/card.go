package sysfs

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
)

// Card is the hardware behind a device. A device in software has the zero Card.
type Card struct {
	Driver   string
	Address  string // on the PCI bus
	ID       string // the vendor's and the part's, as lspci -n gives them
	NUMA     *int
	CPUs     string // that are near it, such as "0-15,32-47"
	Link     *Link  // now
	BestLink *Link

	dir string // that of the PCI function
}

// Link is the speed of a PCI link.
type Link struct {
	GTs   float64 `json:"gt_per_s"`
	Lanes int     `json:"lanes"`
}

func (l Link) String() string { return fmt.Sprintf("%v GT/s x%d", l.GTs, l.Lanes) }

var pciAddress = regexp.MustCompile(`^[0-9a-f]{4,8}:[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]$`)

// CardOn returns the card at an address on this host's PCI bus.
func CardOn(address string) Card {
	if !pciAddress.MatchString(address) {
		return Card{}
	}
	return cardAt(filepath.Join(Live, "bus/pci/devices", address))
}

// cardAt reads the folder that a device's link "device" leads to. A copy of it has no links, but says the same in uevent.
func cardAt(dir string) (c Card) {
	dir, err := filepath.EvalSymlinks(dir)
	if err != nil {
		return c
	}
	if driver, err := os.Readlink(filepath.Join(dir, "driver")); err == nil {
		c.Driver = filepath.Base(driver)
	}
	c.Driver = cmp.Or(c.Driver, event(dir, "DRIVER"))
	if parent := filepath.Dir(dir); !pciAddress.MatchString(filepath.Base(dir)) && pciAddress.MatchString(filepath.Base(parent)) {
		dir = parent // as for virtio, or a subfunction
	}
	c.Address = cmp.Or(pciAddress.FindString(filepath.Base(dir)), event(dir, "PCI_SLOT_NAME"))
	if vendor, part := number(dir, "vendor"), number(dir, "device"); vendor != nil && part != nil {
		c.ID = fmt.Sprintf("%04x:%04x", *vendor, *part)
	}
	c.NUMA, c.CPUs, c.Link, c.BestLink, c.dir = number(dir, "numa_node"), read(dir, "local_cpulist"), link(dir, "current"), link(dir, "max"), dir
	return c
}

func event(dir, key string) string {
	for line := range strings.Lines(read(dir, "uevent")) {
		if value, ok := strings.CutPrefix(line, key+"="); ok {
			return strings.TrimSpace(value)
		}
	}
	return ""
}

// link returns nil for a virtual function, which gives "Unknown", and 0 or 255 lanes.
func link(dir, which string) *Link {
	speed, lanes := leading(read(dir, which+"_link_speed")), number(dir, which+"_link_width")
	if speed == nil || lanes == nil || *lanes == 0 || *lanes > 32 {
		return nil
	}
	return &Link{*speed, *lanes}
}

package verbs

import (
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/sysfs"
)

func Example() {
	driver, _ := hal.Lookup("verbs")
	for _, option := range driver.Info().Options[:2] {
		fmt.Println(hal.Variable(option.Name))
	}
	// Output:
	// DOORBELL_PORT
	// DOORBELL_GID_INDEX
}

// nic returns a device whose first port is down, and whose second has the GIDs.
func nic(linkLayer string, gids ...string) sysfs.RDMADevice {
	p := sysfs.RDMAPort{Number: 2, State: "active", LinkLayer: linkLayer}
	for i, text := range gids {
		address, version, _ := strings.Cut(text, " ")
		p.GIDs = append(p.GIDs, sysfs.GID{Index: i, Address: netip.MustParseAddr(address), RoCEv2: version == "v2"})
	}
	return sysfs.RDMADevice{Name: "nic", Ports: []sysfs.RDMAPort{{Number: 1, State: "down"}, p}}
}

func TestChoiceOfPortAndGID(t *testing.T) {
	dual := nic("Ethernet", "fe80::1 v1", "fe80::1 v2", "::ffff:192.0.2.1 v1", "::ffff:192.0.2.1 v2")
	for _, c := range []struct {
		device  sysfs.RDMADevice
		options hal.Options
		want    string
	}{
		{dual, nil, "3 rc/roce-v2/ipv4"},
		{nic("Ethernet", "fe80::1 v2", "fd93::1 v2"), nil, "1 rc/roce-v2/ipv6"},
		{nic("Ethernet", "::ffff:169.254.0.1 v2", "fd93::1 v2"), nil, "1 rc/roce-v2/ipv6"},
		{nic("InfiniBand", "fe80::2:1", "fec0::2:1"), nil, "0 rc/infiniband/fe80000000000000"},
		{dual, hal.Options{"gid_index": " 02\r\n"}, "2 rc/roce-v1"},
		{dual, hal.Options{"gid_index": "9"}, "no GID at index 9"},
		{dual, hal.Options{"port": "1"}, "port 1 is down"},
		{dual, hal.Options{"port": "0X3"}, "no port 3"},
		{nic("Ethernet"), nil, "port 2 has no GID"},
	} {
		o, err := parseOptions(c.options)
		chosen := choose(c.device, o)
		if got := fmt.Sprint(chosen.gid.Index, " ", chosen.info.Wire, chosen.info.Unusable); err != nil || !strings.Contains(got, c.want) {
			t.Errorf("with %v, got %q and %v; want %q", c.options, got, err, c.want)
		}
	}
	for name, value := range map[string]string{"sl": "16", "pkey": "ffff", "port": "0", "traffic_class": "-1"} {
		if _, err := parseOptions(hal.Options{name: value}); !errors.Is(err, hal.ErrInvalid) || !strings.Contains(err.Error(), hal.Variable(name)) {
			t.Errorf("%s=%s gave %v", name, value, err)
		}
	}
}

func TestNearestDeviceFirstAndEFALeftAlone(t *testing.T) {
	root := t.TempDir()
	write := func(device, name, content string) {
		path := filepath.Join(root, "class/infiniband", device, name)
		if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(content+"\n"), 0o644)); err != nil {
			t.Fatal(err)
		}
	}
	write("efa_0", "device/modalias", "pci:v00001D0Fd0000EFA2sv00001D0F")
	_, probeErr := driver{root: root}.Probe(nil)
	_, openErr := driver{root: root}.Open("efa_0", nil)
	if !strings.Contains(fmt.Sprint(probeErr), "needs the efa backend") || !strings.Contains(fmt.Sprint(openErr), "needs the efa backend") {
		t.Errorf("an EFA device gave %v, and %v", probeErr, openErr)
	}

	for device, c := range map[string][2]string{"a_far": {"0", "400"}, "b_slow": {"ffffffff,ffffffff", "25"}, "c_best": {"ffffffff,ffffffff", "100"}} {
		write(device, "device/local_cpus", c[0])
		write(device, "ports/1/rate", c[1]+" Gb/sec")
		write(device, "ports/1/state", "4: ACTIVE")
	}
	infos, err := driver{root: root}.Probe(nil)
	if err != nil || len(infos) != 3 || infos[0].Name != "c_best" || infos[1].Name != "b_slow" {
		t.Errorf("got %+v, %v", infos, err)
	}
}

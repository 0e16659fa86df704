package hwprobe

import (
	"cmp"
	"encoding/csv"
	"encoding/json"
	"fmt"
	"io/fs"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"reflect"
	"strings"
	"testing"
	"time"
	"unicode"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"
	"golang.org/x/sys/unix"

	"github.com/doorbell/doorbell"
	. "github.com/doorbell/doorbell/internal/testjob"
)

// files has the contents of a tree, by path. N is the NIC's folder, P its port's, and C its card's.
type files map[string]string

const emptyGID = "0000:0000:0000:0000:0000:0000:0000:0000"

var soundNIC = files{
	"N/fw_ver": "22.39.1002", "N/board_id": "MT_0000000359", "N/node_guid": "0c42:a103:0000:0001", "N/node_type": "1: CA",
	"P/state": "4: ACTIVE", "P/phys_state": "5: LinkUp", "P/rate": "100 Gb/sec (4X EDR)", "P/link_layer": "Ethernet", "P/lid": "0x0",
	"P/gids/0": "fe80:0000:0000:0000:0202:c9ff:fe00:0001", "P/gid_attrs/types/0": "RoCE v2", "P/gid_attrs/ndevs/0": "eth7",
	"P/gids/1": "0000:0000:0000:0000:0000:ffff:c000:0201", "P/gid_attrs/types/1": "RoCE v2", "P/gid_attrs/ndevs/1": "eth7", "P/gids/2": emptyGID,
	"P/counters/port_rcv_data": "100", "P/counters/port_xmit_data": "200", "P/counters/port_rcv_packets": "3", "P/counters/port_xmit_packets": "4",
	"P/counters/symbol_error": "5", "P/hw_counters/out_of_buffer": "6", "P/hw_counters/packet_seq_err": "0",
	"C/vendor": "0x15b3", "C/device": "0x101d", "C/numa_node": "1", "C/local_cpulist": "16-31", "C/net/eth7/dev_port": "0",
	"C/current_link_speed": "16.0 GT/s PCIe", "C/current_link_width": "16", "C/max_link_speed": "16.0 GT/s PCIe", "C/max_link_width": "16",
	"class/net/eth7/mtu": "9000", "class/net/eth7/operstate": "up", "class/net/eth7/speed": "100000", "class/net/eth7/queues/rx-0/x": "",
	"class/net/eth7/statistics/rx_errors": "0", "class/net/bonding_masters": "",
}

func (f files) write(tree, nic string) {
	const card = "devices/pci0000:00/0000:3b:00.0"
	for path, content := range f {
		first, rest, _ := strings.Cut(path, "/")
		path = filepath.Join(tree, cmp.Or(files{"N": "class/infiniband/" + nic, "P": "class/infiniband/" + nic + "/ports/1", "C": card}[first], first), rest)
		OK(os.MkdirAll(filepath.Dir(path), 0o755))
		OK(os.WriteFile(path+".new", []byte(content+"\n"), 0o644))
		OK(os.Rename(path+".new", path))
	}
	_ = os.Symlink("../../../"+card, filepath.Join(tree, "class/infiniband", nic, "device")) // unless they are there
	_ = os.Symlink("../../../bus/pci/drivers/mlx5_core", filepath.Join(tree, card, "driver"))
}

func newTree(t *testing.T, changes files) string {
	tree := t.TempDir()
	soundNIC.write(tree, "mlx5_0")
	changes.write(tree, "mlx5_0")
	return tree
}

func listed(tree string) []listedDevice {
	return parsed[struct{ Devices []listedDevice }](probe("list", "--json", "--sysfs", tree)).Devices
}

func words(out string, err error) string {
	OK(err)
	return strings.Join(strings.Fields(out), " ")
}

func TestShowAndSnapshot(t *testing.T) {
	tree, saved := newTree(t, files{"P/counters/link_downed": "N/A (no PMA)"}), t.TempDir()+"/saved"
	const want = "mlx5_0 driver mlx5_core firmware 22.39.1002 model MT_0000000359 GUID 0c42:a103:0000:0001 PCI 0000:3b:00.0, id 15b3:101d " +
		"PCI link 16 GT/s x16, at most 16 GT/s x16 near NUMA node 1, CPUs 16-31 port 1 state active (LinkUp) link Ethernet, 100 Gb/s " +
		"GID 0 fe80::202:c9ff:fe00:1, RoCE v2, eth7 GID 1 ::ffff:192.0.2.1, RoCE v2, eth7 (chosen) interface eth7, MTU 9000 queues 1 receiving, 0 sending " +
		"RNR count 6 errors symbol_error=5, link_downed=unknown backend verbs usable no: it is in a saved tree"
	if got := words(probe("show", " MLX5_0\r", "--sysfs", tree)); got != want {
		t.Errorf("it shows\n%s\nwant\n%s", got, want)
	}
	if got := words(probe("--sysfs", tree)); !strings.Contains(got, "mlx5_0 verbs active 100 Gb/s 1 no: it is in a saved tree eth7 tcp active 100 Gb/s - no") {
		t.Errorf("it lists %s", got)
	}
	Must(probe("snapshot", saved, "--sysfs", tree))
	if _, err := probe("snapshot", saved); err == nil || !strings.Contains(err.Error(), "not empty") {
		t.Errorf("a second snapshot in one folder: %v", err)
	}
	if want, got := shown("--sysfs", tree), shown("--sysfs", saved); !reflect.DeepEqual(got, want) {
		t.Errorf("the snapshot shows\n%s\nwant\n%s", Must(json.Marshal(got)), Must(json.Marshal(want)))
	}
	live := t.TempDir()
	Must(probe("snapshot", live))
	if report := string(Must(os.ReadFile(live + "/report.json"))); *shown("lo", "--sysfs", live)[0].Ports[0].Interface.MTU < 1500 || !strings.Contains(report, `"name":"shm"`) {
		t.Errorf("this host's snapshot has the report %s", report)
	}
}

func TestFindingsInATree(t *testing.T) {
	infiniBand := func(state, physical string) files {
		return files{"P/link_layer": "InfiniBand", "P/state": state, "P/phys_state": physical}
	}
	for _, c := range []struct {
		fault files
		code  string
		exit  exitCode
		says  string
	}{
		{files{"P/state": "1: DOWN"}, "port-down", failure, "ip link set dev eth7 up"},
		{infiniBand("2: INIT", "5: LinkUp"), "port-down", failure, "opensm"},
		{infiniBand("1: DOWN", "2: Polling"), "port-down", failure, "cable"},
		{infiniBand("1: DOWN", "3: Disabled"), "port-down", failure, "ibportstate -C mlx5_0 -P 1 -D 0 1 enable"},
		{files{"P/gids/0": emptyGID, "P/gids/1": emptyGID}, "no-gid", failure, "ip address add ADDRESS/PREFIX dev eth7"},
		{files{"P/gids/1": emptyGID}, "no-gid", warning, "only link-local"},
		{files{"C/current_link_width": "8"}, "pci-link", warning, "16 GT/s x8, and it can do 16 GT/s x16"},
		{files{"C/current_link_speed": "8 GT/s"}, "pci-link", warning, "lspci -vv -PP -s 0000:3b:00.0"},
		{files{"class/net/eth7/mtu": "300"}, "mtu", failure, "ip link set dev eth7 mtu 1500"},
		{files{"class/net/eth7/mtu": "4096"}, "mtu", warning, "ip link set dev eth7 mtu 4200"},
		{files{"class/net/eth7/mtu": "4191"}, "mtu", warning, "just too little"},
		{files{"N/node_type": "4: RNIC", "C/current_link_width": "8"}, "pci-link", note, "x8"},
		{files{"N/node_type": "4: RNIC"}, "unsupported", note, "iWARP"},
	} {
		tree := newTree(t, c.fault)
		doctor := []string{"doctor", "--interval", "1ms", "--sysfs", tree}
		out, err := probe(doctor...)
		exit, _ := err.(exitCode) //nolint:errorlint // it is not wrapped
		if exit != c.exit || !strings.Contains(out, c.says) || !strings.Contains(out, severities[c.exit]+": mlx5_0") || !strings.Contains(out, "["+c.code+"]") {
			t.Errorf("with %v, it ends with %v and says\n%s", c.fault, err, out)
		}
		if d := listed(tree)[0]; c.code == "port-down" && !strings.Contains(d.Advice, c.says) {
			t.Errorf("with %v, it lists %+v", c.fault, d)
		}
		Must(probe(append(doctor, "--ignore", strings.ToUpper(c.code))...))
		soundNIC.write(tree, "mlx5_0")
		if d := parsed[diagnosis](probe(append(doctor, "--json")...)); !d.OK || len(d.Findings) > 0 {
			t.Errorf("once %v is mended, it finds %+v", c.fault, d)
		}
	}

	// A second port that is down, and a virtual function's link, leave the device usable.
	tree := newTree(t, files{"N/ports/2/state": "1: DOWN", "C/current_link_speed": "Unknown", "C/current_link_width": "0"})
	if d := parsed[diagnosis](probe("doctor", "--json", "--interval", "1ms", "--sysfs", tree)); len(d.Findings) != 1 || d.Findings[0].Severity != "warning" {
		t.Errorf("it finds %+v", d)
	}

	// A GID on a VLAN can have a smaller MTU than the port, which only the open device tells.
	inv := Must(survey(newTree(t, files{"class/net/eth7/mtu": "1500"})))
	for mtu, want := range map[int]int{1024: 0, 4096: 1} {
		if inv.devices[0].offers[0].Ports[0].MTU = mtu; len(inv.misfits(inv.devices[0])) != want {
			t.Errorf("with payloads of %d, it finds %+v", mtu, inv.misfits(inv.devices[0]))
		}
	}
}

func TestANarrowLinkOfAPlainInterface(t *testing.T) {
	for mbps, sound := range map[string]bool{"1000": true, "10000": false} {
		tree := t.TempDir()
		files{
			"class/net/eno1/speed": mbps, "class/net/eno1/device/current_link_speed": "5.0 GT/s PCIe", "class/net/eno1/device/current_link_width": "1",
			"class/net/eno1/device/max_link_speed": "5.0 GT/s PCIe", "class/net/eno1/device/max_link_width": "2",
		}.write(tree, "")
		doctor := []string{"doctor", "--json", "--interval", "1us", "--sysfs", tree}
		if d := parsed[diagnosis](probe(doctor...)); d.OK != sound || d.find("pci-link") == nil || parsed[diagnosis](probe(append(doctor, "eno1")...)).OK {
			t.Errorf("at %s Mb/s, it finds %+v", mbps, d)
		}
	}
}

func TestAnEmptyTree(t *testing.T) {
	if d := parsed[diagnosis](probe("doctor", "--json", "--sysfs", t.TempDir())); !d.OK || d.find("no-device") == nil {
		t.Errorf("it finds %+v", d)
	}
}

func TestAGIDThatEndsInZeros(t *testing.T) {
	for layer, want := range map[string]int{"Ethernet": 2, "InfiniBand": 1} {
		tree := newTree(t, files{"P/link_layer": layer, "P/gids/1": "2001:0db8:0000:0001:0000:0000:0000:0000", "P/gids/2": "fe80" + emptyGID[4:]})
		if gids := shown("--sysfs", tree)[0].Ports[0].GIDs; len(gids) != want || !gids[want-1].Chosen {
			t.Errorf("on %s, it shows %+v", layer, gids)
		}
	}
}

func TestRisingErrors(t *testing.T) {
	tree, stop := newTree(t, nil), make(chan struct{})
	go func() {
		for n := 6; ; n++ {
			files{"P/counters/symbol_error": fmt.Sprint(n), "class/net/eth7/statistics/rx_errors": fmt.Sprint(n)}.write(tree, "mlx5_0")
			select {
			case stop <- struct{}{}:
				return
			case <-time.After(time.Millisecond):
			}
		}
	}()
	doctor := func() diagnosis {
		return parsed[diagnosis](probe("doctor", "--json", "--interval", "20ms", "--sysfs", tree))
	}
	d := doctor()
	for tries := 0; len(d.Findings) < 2 && tries < 1000; tries++ {
		d = doctor()
	}
	if <-stop; d.OK || len(d.Findings) != 2 || !strings.Contains(d.Findings[0].Cause, "symbol_error by") || !strings.Contains(d.Findings[1].Cause, "rx_errors by") {
		t.Errorf("while they rise, it finds %+v", d)
	}
	if d := doctor(); !d.OK {
		t.Errorf("once they stand still, it finds %+v", d)
	}
}

func TestRates(t *testing.T) {
	tree := newTree(t, nil)
	inv := Must(survey(tree))
	before := Must(inv.read(inv.devices[:1]))
	files{"P/counters/port_rcv_data": "600", "P/counters/port_xmit_data": "0", "P/counters/port_rcv_packets": "9", "P/counters/symbol_error": "6", "P/hw_counters/packet_seq_err": "2"}.write(tree, "mlx5_0")
	after := Must(inv.read(inv.devices[:1]))
	after.at = before.at.Add(2 * time.Second)
	const want = `[{"device":"mlx5_0","kind":"rdma","port":1,"rx_bytes":1000,"tx_bytes":null,"rx_packets":3,"tx_packets":0,"errors":1.5}]`
	if got := string(Must(json.Marshal(rates(before, after)))); got != want {
		t.Errorf("got %s", got)
	}
}

func TestCountersOfOtherDrivers(t *testing.T) {
	tree := t.TempDir()
	files{"P/hw_counters/rx_bytes": "7", "P/hw_counters/rnr_naks_rcvd": "1", "P/hw_counters/rx_roce_discards": "2"}.write(tree, "bnxt_re0")
	files{"P/hw_counters/ip4InOctets": "3", "P/hw_counters/ip6InOctets": "4", "P/hw_counters/RNR sent": "1", "P/hw_counters/CRC errors": "2"}.write(tree, "irdma0")
	files{"P/counters/port_rcv_data": "4294967295", "P/hw_counters/sq_num_rnr": "1", "P/hw_counters/sq_num_oos": "2"}.write(tree, "mlx4_0")
	var got []string
	for _, d := range shown("--sysfs", tree) {
		p := d.Ports[0]
		got = append(got, joined(" ", text("%d", p.Counters.RxBytes), text("%d", p.RNR), string(Must(json.Marshal(p.Counters.Errors)))))
	}
	if got := strings.Join(got, ", "); got != `7 1 {"rx_roce_discards":2}, 7 1 {"CRC errors":2}, 1 {"sq_num_oos":2}` {
		t.Errorf("it shows %s", got)
	}
}

func TestACounterThatCannotBeRead(t *testing.T) {
	for _, spoil := range []func(path string) error{
		func(path string) error { return os.WriteFile(path, []byte("N/A (no PMA)\n"), 0o644) },
		func(path string) error { return os.Mkdir(path, 0o755) },
		func(path string) error { return os.Symlink("/dev/zero", path) },
		func(path string) error { return unix.Mkfifo(path, 0o644) },
	} {
		tree := newTree(t, nil)
		soundNIC.write(tree, "mlx5_1")
		path := tree + "/class/infiniband/mlx5_0/ports/1/counters/port_rcv_data"
		OK(os.Remove(path))
		OK(spoil(path))
		all, metrics := shown("--sysfs", tree), Must(probe("watch", "--prometheus", "--sysfs", tree))
		if a, b := all[0].Ports[0].Counters, all[1].Ports[0].Counters; a.RxBytes != nil || *a.TxBytes != 800 || *b.RxBytes != 400 ||
			strings.Contains(metrics, `receive_bytes_total{device="mlx5_0"`) || !strings.Contains(metrics, `receive_bytes_total{device="mlx5_1",kind="rdma",port="1"} 400`) {
			t.Errorf("it shows %+v and %+v, and the metrics\n%s", a, b, metrics)
		}
	}
}

func TestRatesOfPorts(t *testing.T) {
	for rate, want := range map[string]string{"0 GB/sec": "0", "": "null", "2.5 Gb/sec (1X SDR)": "2.5", "400 Gb/sec (4X NDR)\r": "400", "NaN Gb/sec": "null"} {
		if got := string(Must(json.Marshal(listed(newTree(t, files{"P/rate": rate}))[0].Ports[0].RateGbps))); got != want {
			t.Errorf("the rate %q is %s", rate, got)
		}
	}
}

// eachMissing takes each file and folder of a tree away in turn.
func eachMissing(t *testing.T, tree string) {
	var paths []string
	OK(filepath.WalkDir(tree, func(path string, _ fs.DirEntry, err error) error {
		paths = append(paths, path)
		return err
	}))
	aside, whole := t.TempDir()+"/aside", len(listed(tree))
	for _, path := range paths[1:] {
		OK(os.Rename(path, aside))
		inv := Must(survey(tree))
		if depth := strings.Count(path[len(tree):], "/"); depth > 3 && len(inv.list()) != whole {
			t.Errorf("without %s, it lists %d devices of %d", path, len(inv.list()), whole)
		}
		if whole < 4 {
			Must(probe("show", "--sysfs", tree))
			Must(probe("watch", "--prometheus", "--sysfs", tree))
			parsed[diagnosis](probe("doctor", "--json", "--interval", "1us", "--sysfs", tree))
		}
		OK(os.Rename(aside, path))
	}
}

func TestEachFileMissing(t *testing.T) { eachMissing(t, newTree(t, nil)) }

func TestPublicTrees(t *testing.T) {
	folder := os.Getenv("DOORBELL_TEST_SYSFS")
	if folder == "" {
		t.Skip("it needs outside data: DOORBELL_TEST_SYSFS names a folder with the trees of gpud, procfs and node_exporter")
	}
	h100 := map[string]string{"mlx5_bond_0": "Ethernet 200"}
	for _, n := range "01456789" {
		h100["mlx5_"+string(n)] = "InfiniBand 400"
	}
	for name, want := range map[string]map[string]string{
		"gpud":          h100,
		"procfs":        {"hfi1_0": "InfiniBand 100", "mlx4_0": "InfiniBand 40 InfiniBand 40", "mlx5_0": "InfiniBand 25"},
		"node_exporter": {"i40iw0": "InfiniBand 10 unknown", "mlx4_0": "InfiniBand 40 InfiniBand 40"},
	} {
		tree, got := t.TempDir(), map[string]string{}
		Must(exec.Command("tar", "xzf", folder+"/"+name+".tar.gz", "-C", tree).Output())
		for _, d := range shown("--sysfs", tree) {
			for _, p := range d.Ports {
				got[d.Name] = joined(" ", got[d.Name], *p.LinkLayer, fmt.Sprint(*p.RateGbps))
				if p.Counters.RxBytes == nil && p.Counters.Errors["link_downed"] == nil {
					got[d.Name] += " unknown"
				}
			}
		}
		if !maps.Equal(got, want) {
			t.Errorf("%s has %v", name, got)
		}
		eachMissing(t, tree)
	}
}

func TestANameStaysText(t *testing.T) {
	const name = "=a\"b\\c',\x1b[31m\n\u009b$(id)\x7f"
	tree := t.TempDir()
	soundNIC.write(tree, name)
	files{"P/state": "1: DOWN", "P/link_layer": "InfiniBand", "P/phys_state": "3: Disabled", "N/fw_ver": name}.write(tree, name)
	outputs := map[string]string{}
	for _, args := range []string{"list", "list --json", "show", "show --json", "doctor --interval 1ms", "doctor --interval 1ms --json", "watch -c 1 --interval 1ms", "watch --prometheus"} {
		outputs[args], _ = probe(append(strings.Fields(args), "--sysfs", tree)...)
	}
	var table strings.Builder
	report := benchReport{benchFlags: &benchFlags{csv: true}, out: screenOf(&table), status: screenOf(&table), route: doorbell.Route{Device: name}}
	OK(report.add(Must(parseCases("put-bw/8", nil))[0], figure{Value: 1}, true))
	outputs["csv"] = table.String()
	for args, out := range outputs {
		if !strings.Contains(out, "$(id)") || strings.ContainsFunc(out, func(r rune) bool { return r != '\n' && !unicode.IsPrint(r) }) {
			t.Errorf("%s prints %q", args, out)
		}
	}
	parser := expfmt.NewTextParser(model.LegacyValidation)
	label := Must(parser.TextToMetricFamilies(strings.NewReader(outputs["watch --prometheus"])))["doorbell_port_errors_total"].GetMetric()[0].GetLabel()[0]
	cell := Must(csv.NewReader(strings.NewReader(outputs["csv"])).ReadAll())[1][3]
	advice := parsed[diagnosis](outputs["doctor --interval 1ms --json"], nil).find("port-down").Advice
	argument := string(Must(exec.Command("sh", "-c", `ibportstate() { printf %s "$2"; }; `+advice).Output()))
	if listed(tree)[0].Name != name || label.GetValue() != printable(name) || cell != "'"+printable(name) || argument != name {
		t.Errorf("the name is %q in JSON, %q in the metrics, %q in CSV and %q in a command", listed(tree)[0].Name, label.GetValue(), cell, argument)
	}
}

func TestANameThatIsNoUTF8(t *testing.T) {
	if got := printable("\xfe\xff\ufffd"); got != `\xfe\xff`+"\ufffd" {
		t.Errorf("got %q", got)
	}
}

func TestAThousandDevices(t *testing.T) {
	tree := newTree(t, nil)
	for i := 1; i < 1000; i++ {
		OK(os.Symlink("mlx5_0", fmt.Sprint(tree, "/class/infiniband/mlx5_", i)))
	}
	files{"P/gids/1": emptyGID}.write(tree, "mlx5_0")
	if out, _ := probe("doctor", "--interval", "1ms", "--sysfs", tree); len(listed(tree)) != 1001 || !strings.Contains(out, "and 992 more") || strings.Count(out, "\n") > 10 {
		t.Errorf("it lists %d devices, and finds\n%s", len(listed(tree)), out)
	}
}

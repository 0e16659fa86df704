package sysfs

import (
	"cmp"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
)

// saved is the files that describe a device, by its class. Others can take long to read, or reach the hardware.
var saved = map[string]string{
	rdmaClass: `node_type node_guid sys_image_guid fw_ver hca_type hw_rev board_id parent device/net/*/dev_port
		ports/*/state ports/*/phys_state ports/*/rate ports/*/link_layer ports/*/lid ports/*/sm_lid ports/*/cap_mask
		ports/*/gids/* ports/*/gid_attrs/*/* ports/*/counters/* ports/*/counters_ext/* ports/*/hw_counters/*`,
	verbsClass: `ibdev dev abi_version`,
	netClass:   `address operstate mtu speed type statistics/*`,
	"": `vendor device modalias numa_node local_cpus local_cpulist
		current_link_speed current_link_width max_link_speed max_link_width`, // of a card
}

// Save copies what this package reads under root into a folder, without links.
func Save(root, to string) (err error) {
	write := func(path, content string) {
		err = cmp.Or(err, os.MkdirAll(filepath.Dir(path), 0o777), os.WriteFile(path, []byte(content+"\n"), 0o666))
	}
	copyAll := func(from, to, patterns string) {
		for pattern := range strings.FieldsSeq(patterns) {
			paths, _ := fs.Glob(os.DirFS(from), pattern) // the patterns are sound
			for _, path := range paths {
				// A counter that cannot be read stays, as unknown.
				if content := read(from, path); content != "" || strings.Contains(path, "counters") {
					write(filepath.Join(to, path), content)
				}
			}
		}
	}
	for _, class := range []string{rdmaClass, verbsClass, netClass} {
		for _, name := range folders(root, class) {
			from, to := filepath.Join(root, class, name), filepath.Join(to, class, name)
			err = cmp.Or(err, os.MkdirAll(to, 0o777))
			copyAll(from, to, saved[class])
			for _, queue := range names(from, "queues") {
				err = cmp.Or(err, os.MkdirAll(filepath.Join(to, "queues", queue), 0o777))
			}
			if card := cardAt(filepath.Join(from, "device")); card.dir != "" && class != verbsClass {
				copyAll(card.dir, filepath.Join(to, "device"), saved[""])
				write(filepath.Join(to, "device/uevent"), fmt.Sprintf("DRIVER=%s\nPCI_SLOT_NAME=%s", card.Driver, card.Address))
			}
		}
	}
	return err
}

package main

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"
)

const (
	deviceFolder = "/dev/infiniband"
	vendorID     = 0x1d0f
)

// part is the PCI device id. libfabric knows that the first has two rings to a completion queue.
func (o *options) part() uint32 { return 0xefa0 + uint32(o.generation/withWrite) }

func nameOf(device int) string { return fmt.Sprint("efa_", device) }

// gidOf is link-local, as a real one is.
func gidOf(device int) [16]byte {
	return [16]byte{0: 0xfe, 0x80, 9: 0xef, 0xa0, 0xff, 0xfe, 15: byte(device + 1)}
}

// plantTree shows the devices in /sys and /dev, to this mount namespace alone, in place of any real ones.
func plantTree(o options) error {
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
		return os.NewSyscallError("mount", err)
	}
	if err := errors.Join(makeWritable("/sys/class"), makeWritable("/dev")); err != nil {
		return err
	}
	files := map[string]string{"/sys/class/infiniband_verbs/abi_version": "6"}
	for i := range o.devices {
		// libfabric takes the PCI address and the driver's name from where the links lead.
		gid, folder, pci := gidOf(i), "/sys/class/infiniband/"+nameOf(i), fmt.Sprintf("/sys/class/.pci/0000:%02x:00.0", 16+i)
		if err := errors.Join(os.MkdirAll(folder, 0o755), os.MkdirAll(pci+"/../efa", 0o755), os.Symlink(pci, folder+"/device"), os.Symlink("../efa", pci+"/driver")); err != nil {
			return err
		}
		for path, content := range map[string]string{
			"V/ibdev": nameOf(i), "V/abi_version": "1", "V/dev": "1:3", // the numbers of /dev/null
			"D/node_type": "7: unspecified", "D/node_guid": "0000:0000:0000:0000",
			"D/device/modalias": fmt.Sprintf("pci:v%08Xd%08Xsv%08[1]Xsd%08[2]Xbc02sc00i00", vendorID, o.part()),
			"D/device/vendor":   fmt.Sprintf("%#x", vendorID), "D/device/device": fmt.Sprintf("%#x", o.part()),
			"D/ports/1/state": "4: ACTIVE", "D/ports/1/phys_state": "5: LinkUp", "D/ports/1/link_layer": "Unknown",
			"D/ports/1/rate": "100 Gb/sec (4X EDR)", "D/ports/1/pkeys/0": "0xffff",
			"D/ports/1/gids/0": fmt.Sprintf("%x:%x:%x:%x:%x:%x:%x:%x", gid[0:2], gid[2:4], gid[4:6], gid[6:8], gid[8:10], gid[10:12], gid[12:14], gid[14:]),
		} {
			files[map[byte]string{'V': fmt.Sprint("/sys/class/infiniband_verbs/uverbs", i), 'D': folder}[path[0]]+path[1:]] = content
		}
		files[fmt.Sprint(deviceFolder, "/uverbs", i)] = ""
	}
	for path, content := range files {
		err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), os.WriteFile(path, []byte(content+"\n"), 0o444))
		// The library insists on a character device, and a mount keeps the name by which the model tells them apart.
		if err == nil && filepath.Dir(path) == deviceFolder {
			err = os.NewSyscallError("mount", unix.Mount("/dev/null", path, "", unix.MS_BIND, ""))
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// makeWritable covers a folder with one that has the same entries, but for RDMA's.
func makeWritable(dir string) error {
	old, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer old.Close()
	entries, err := old.ReadDir(0)
	if err != nil {
		return err
	}
	// A copy of the mounts, since the cover will be among them.
	tree, err := unix.OpenTree(unix.AT_FDCWD, dir, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_RECURSIVE)
	if err != nil {
		return fmt.Errorf("copying the mounts of %s: %w", dir, err)
	}
	defer unix.Close(tree) //nolint:errcheck // it is only a handle
	host := dir + "/.host"
	errs := []error{unix.Mount("efasim", dir, "tmpfs", 0, "mode=755"), os.Mkdir(host, 0o755), unix.MoveMount(tree, "", unix.AT_FDCWD, host, unix.MOVE_MOUNT_F_EMPTY_PATH)}
	for _, e := range entries {
		switch path := filepath.Join(dir, e.Name()); {
		case strings.HasPrefix(e.Name(), "infiniband"):
		case e.IsDir(): // whose own links lead up and out
			errs = append(errs, os.Mkdir(path, 0o755), unix.Mount(filepath.Join(host, e.Name()), path, "", unix.MS_BIND|unix.MS_REC, ""))
		default:
			errs = append(errs, os.Symlink(".host/"+e.Name(), path))
		}
	}
	if err := errors.Join(errs...); err != nil {
		return fmt.Errorf("covering %s: %w", dir, err)
	}
	return nil
}

package hwprobe

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/spf13/cobra"
	"golang.org/x/sys/unix"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/sysfs"
)

func snapshotCommand() *cobra.Command {
	var f inspectFlags
	cmd := &cobra.Command{
		Use:   "snapshot FOLDER",
		Short: "Save the devices' state for a bug report",
		Long: "Save the devices' state in a new folder, which --sysfs reads. Its report.json\n" +
			"has what show and doctor say. Both hold this host's network addresses.",
		Example: "  hwprobe snapshot node7\n  hwprobe doctor --sysfs node7",
		Args:    cobra.ArbitraryArgs,
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) != 1 {
				return errors.New("name one new folder, as in hwprobe snapshot node7")
			}
			folder := filepath.Clean(args[0])
			if err := f.snapshot(folder); err != nil {
				return err
			} else if f.json {
				return printJSON(cmd.OutOrStdout(), map[string]any{"folder": folder})
			}
			s := screenOf(cmd.OutOrStdout())
			s.printf("Saved. To make one file of it:\n  tar czf snapshot.tar.gz -C %s .\n", printable(hal.ShellWord(folder)))
			return s.err
		},
	}
	f.add(cmd)
	return cmd
}

func (f *inspectFlags) snapshot(folder string) error {
	inv, err := survey(f.tree)
	if err != nil {
		return err
	}
	if entries, _ := os.ReadDir(folder); len(entries) > 0 {
		return fmt.Errorf("%s is not empty, and has been left alone; name a new folder", folder)
	}
	report := map[string]any{"version": version(), "time": time.Now(), "devices": inv.show(inv.devices)}
	if report["findings"], err = (&doctorFlags{inspectFlags: *f, interval: 100 * time.Millisecond}).examine(nil); err != nil {
		report["findings"], report["error"] = nil, err.Error() // such as a variable that names no device
	}
	var system unix.Utsname
	if f.tree == "" && unix.Uname(&system) == nil {
		report["kernel"] = unix.ByteSliceToString(system.Release[:])
	}
	var encoded bytes.Buffer
	if err := errors.Join(os.MkdirAll(folder, 0o777), printJSON(&encoded, report)); err != nil {
		return err
	}
	return cmp.Or(sysfs.Save(cmp.Or(inv.tree, sysfs.Live), folder), os.WriteFile(filepath.Join(folder, "report.json"), encoded.Bytes(), 0o666))
}

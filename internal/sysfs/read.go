// Package sysfs reads what the kernel says of RDMA devices and network interfaces, from /sys or a saved
// copy. Whatever cannot be read is unknown, never an error or a zero.
package sysfs

import (
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// Live is the root of this host's tree.
const Live = "/sys"

// read takes a page at most, as sysfs gives, and does not wait for a pipe in a saved tree.
func read(dir, name string) string {
	fd, err := unix.Open(filepath.Join(dir, name), unix.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY|unix.O_CLOEXEC, 0)
	if err != nil {
		return ""
	}
	defer unix.Close(fd) //nolint:errcheck // it was only read
	var page [4096]byte
	n, _ := unix.Read(fd, page[:])
	return strings.TrimSpace(strings.TrimPrefix(string(page[:max(n, 0)]), "\ufeff"))
}

// number reads a file that holds one, of zero or more, in decimal or after 0x.
func number(dir, name string) *int {
	if n, err := strconv.ParseUint(read(dir, name), 0, 31); err == nil {
		return new(int(n))
	}
	return nil
}

func count(dir, name string) *uint64 {
	if n, err := strconv.ParseUint(read(dir, name), 10, 64); err == nil {
		return &n
	}
	return nil
}

// leading reads the number at the start of a text such as "400 Gb/sec (4X NDR)".
func leading(text string) *float64 {
	word, _, _ := strings.Cut(text, " ")
	if x, err := strconv.ParseFloat(word, 64); err == nil && x >= 0 && x < 1e9 {
		return &x
	}
	return nil
}

// label returns the name in a text such as "4: ACTIVE".
func label(text string) string {
	_, name, _ := strings.Cut(text, ": ")
	return name
}

// names returns a folder's entries, in order.
func names(dir ...string) (names []string) {
	entries, _ := os.ReadDir(filepath.Join(dir...)) // one that is not there has none
	for _, e := range entries {
		names = append(names, e.Name())
	}
	return names
}

// folders returns those entries of a class that are devices. The files beside them, such as bonding_masters, are not.
func folders(root, class string) []string {
	return slices.DeleteFunc(names(root, class), func(name string) bool {
		info, err := os.Stat(filepath.Join(root, class, name))
		return err == nil && !info.IsDir()
	})
}

// numbered returns the numbers that name a folder's entries, in order.
func numbered(dir ...string) (numbers []int) {
	for _, name := range names(dir...) {
		if n, err := strconv.Atoi(name); err == nil {
			numbers = append(numbers, n)
		}
	}
	slices.Sort(numbers)
	return numbers
}

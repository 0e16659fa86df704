package hwprobe

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"time"

	"github.com/dustin/go-humanize"
	"github.com/spf13/cobra"
)

const maxSize = 1 << 30

// parseSize reads k, M and G, with or without a B, as powers of 1,024, as the tools of this field do.
// Only a size with one of those may have a fraction.
func parseSize(text string) (int, error) {
	unit := strings.TrimSuffix(strings.ToLower(strings.TrimSpace(text)), "b")
	if strings.HasSuffix(unit, "k") || strings.HasSuffix(unit, "m") || strings.HasSuffix(unit, "g") {
		unit += "i"
	} else if _, fraction, _ := strings.Cut(unit, "."); strings.ContainsAny(fraction, "123456789") && !strings.HasSuffix(unit, "i") {
		return 0, fmt.Errorf("%q is no whole number of bytes; a size is such as 65536, 64k or 1.5M", text)
	}
	n, err := humanize.ParseBytes(unit)
	if err != nil || n > maxSize {
		return 0, fmt.Errorf("%q is no size from 0 to 1GiB, such as 65536 or 64k", text)
	}
	return int(n), nil
}

// parseSizes reads one size, or a range such as 8..1M, which doubles from the first and ends with the last.
func parseSizes(text string) (sizes []int, err error) {
	from, to, ranged := strings.Cut(strings.Replace(text, "-", "..", 1), "..")
	if !ranged || strings.TrimSpace(from) == "" {
		from, to = text, text
	}
	first, err := parseSize(from)
	if err != nil {
		return nil, err
	}
	last, err := parseSize(to)
	if err != nil {
		return nil, err
	} else if last < first {
		return nil, fmt.Errorf("the range %q goes down", text)
	}
	for n := first; n < last; n = max(1, 2*n) {
		sizes = append(sizes, n)
	}
	return append(sizes, last), nil
}

// shortSize writes a size as parseSize reads it.
func shortSize(n int) string {
	for _, unit := range []string{"", "k", "M"} {
		if n == 0 || n%1024 != 0 {
			return fmt.Sprint(n, unit)
		}
		n /= 1024
	}
	return fmt.Sprint(n, "G")
}

type sizeValue int

func (v *sizeValue) String() string { return shortSize(int(*v)) }
func (*sizeValue) Type() string     { return "size" }

func (v *sizeValue) Set(text string) error {
	n, err := parseSize(text)
	*v = sizeValue(n)
	return err
}

// timeValue is a time above zero. A bare number is seconds.
type timeValue time.Duration

func timeFlag(cmd *cobra.Command, d *time.Duration, name string, standard time.Duration, help string) {
	*d = standard
	cmd.Flags().Var((*timeValue)(d), name, help)
}

func (v *timeValue) String() string { return time.Duration(*v).String() }
func (*timeValue) Type() string     { return "time" }

func (v *timeValue) Set(text string) error {
	text = strings.ToLower(strings.Join(strings.Fields(text), ""))
	if _, err := strconv.ParseFloat(text, 64); err == nil {
		text += "s"
	}
	d, err := time.ParseDuration(text)
	if err != nil || d <= 0 {
		return errors.New("it takes a time above zero, such as 2s or 500ms")
	}
	*v = timeValue(d)
	return nil
}

package hal

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Option is a setting that a backend takes. Users set it in code, or with the
// environment variable DOORBELL_ followed by its name in upper case.
type Option struct {
	Name string // in lower case, with underscores
	Help string
}

// Options holds settings by name. Its methods read them as people type them, and
// their errors name the variable.
type Options map[string]string

// OptionsFrom returns the settings that d declares, looking up their variables with getenv.
func OptionsFrom(d Driver, getenv func(string) string) Options {
	options := Options{}
	for _, o := range d.Info().Options {
		if value := strings.TrimSpace(getenv(Variable(o.Name))); value != "" {
			options[o.Name] = value
		}
	}
	return options
}

// Variable returns the environment variable that sets an option.
func Variable(option string) string { return "DOORBELL_" + strings.ToUpper(option) }

func (o Options) text(name string) string {
	return strings.ToLower(strings.Join(strings.Fields(o[name]), ""))
}

func (o Options) invalid(name, takes string) error {
	return fmt.Errorf("%w: %s is %q; it takes %s", ErrInvalid, Variable(name), o[name], takes)
}

// Int returns a number from low to high, in decimal or after 0x, or standard if it is not set.
func (o Options) Int(name string, low, high, standard int) (int, error) {
	if o.text(name) == "" {
		return standard, nil
	}
	digits, hex := strings.CutPrefix(strings.ToLower(strings.TrimSpace(o[name])), "0x")
	base := 10 // and not octal for a leading zero
	if hex {
		base = 16
	}
	n, err := strconv.ParseInt(digits, base, 64)
	if err != nil || int(n) < low || int(n) > high {
		return 0, o.invalid(name, fmt.Sprintf("a number from %d to %d", low, high))
	}
	return int(n), nil
}

// Choice returns one of the choices, which are in lower case, or "" if it is not set.
func (o Options) Choice(name string, choices ...string) (string, error) {
	if text := o.text(name); text == "" || slices.Contains(choices, text) {
		return text, nil
	}
	return "", o.invalid(name, strings.Join(choices, " or "))
}

// Range returns the first and last of a range of ports, or zeros if it is not set.
func (o Options) Range(name string) (ports [2]int, err error) {
	first, last, _ := strings.Cut(strings.ReplaceAll(o.text(name), ":", "-"), "-")
	ports[0], _ = strconv.Atoi(first) // zero is refused below
	ports[1], _ = strconv.Atoi(cmp.Or(last, first))
	if o.text(name) != "" && (ports[0] < 1 || ports[1] < ports[0] || ports[1] >= 1<<16) {
		return ports, o.invalid(name, "a range such as 40000-40100")
	}
	return ports, nil
}

// Duration returns a time from 100 ms to 24 days, or standard if it is not set.
func (o Options) Duration(name string, standard time.Duration) (time.Duration, error) {
	d, err := time.ParseDuration(cmp.Or(o.text(name), standard.String()))
	if err != nil || d < 100*time.Millisecond || d > 24*24*time.Hour {
		return 0, o.invalid(name, "a time such as 30s or 5m, from 100ms to 576h")
	}
	return d, nil
}

package hal

import (
	"regexp"
	"slices"
	"strings"
)

// Finding is something that is wrong with a device, as hwprobe doctor reports it.
type Finding struct {
	Code  string // names the kind of fault for scripts, such as "port-down"
	Fatal bool   // the device cannot work until it is mended
	Cause string

	// Advice is the command that mends it, or words where no command does. It is empty
	// for what cannot be mended, which is then no fault of the host's.
	Advice string
}

// Reject adds a fatal finding, and makes the device unusable. The first reason stands.
func (d *DeviceInfo) Reject(code, cause, advice string) {
	if d.Unusable == "" {
		d.Unusable, d.Advice = cause, advice
	}
	d.Findings = append(slices.DeleteFunc(d.Findings, func(f Finding) bool { return f.Cause == cause }), Finding{code, true, cause, advice})
}

var plainWord = regexp.MustCompile(`^[\w@%+=:,./-]+$`)

// ShellWord quotes a name for the command in an Advice.
func ShellWord(name string) string {
	if plainWord.MatchString(name) {
		return name
	}
	return "'" + strings.ReplaceAll(name, "'", `'\''`) + "'"
}

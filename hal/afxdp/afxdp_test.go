package afxdp_test

import (
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/hal/haltest"
	. "github.com/doorbell/doorbell/internal/testjob"
	"github.com/doorbell/doorbell/internal/testproc"
)

func driver() hal.Driver { return Must(hal.Lookup("afxdp")) }

// inRig reports whether the test is on its hosts. If not, it runs it there, once for each of the
// shapes: flags of rig/hosts, and then variables.
func inRig(t *testing.T, shapes ...string) bool {
	if hosts, _ := testproc.Hosts(); len(hosts) > 0 {
		return true
	}
	Root(t)
	t.Setenv("DOORBELL_BACKEND", "afxdp")
	t.Setenv("DOORBELL_DEVICE", "eth0")
	for _, shape := range shapes {
		flags, variables, _ := strings.Cut(shape, ";")
		testproc.RunOnHosts(t, strings.Fields(flags), strings.Fields(variables))
	}
	return false
}

func TestConformance(t *testing.T) {
	shapes := []string{"-hosts 1 -spare 1; DOORBELL_PEER_TIMEOUT=3s", "-pair -mtu 9000; DOORBELL_XDP_MODE=generic", "-loss 1 -mtu 9000; DOORBELL_XDP_ADDRESS=2001:db8::$N"}
	if inRig(t, shapes[:Scale(3, 1)]...) {
		haltest.Run(t, driver(), hal.OptionsFrom(driver(), os.Getenv))
	}
}

func Example() {
	driver, _ := hal.Lookup("afxdp")
	for _, option := range driver.Info().Options[:2] {
		fmt.Println(hal.Variable(option.Name))
	}
	// Output:
	// DOORBELL_XDP_ADDRESS
	// DOORBELL_XDP_MODE
}

func TestOptionsAsPeopleTypeThem(t *testing.T) {
	if _, err := driver().Probe(hal.Options{"xdp_mode": " Generic\r\n", "xdp_address": "[FE80::1%eth0]", "xdp_polling": "BUSY"}); err != nil {
		t.Error(err)
	}
	for name, value := range map[string]string{"xdp_mode": "skb", "xdp_address": "192.0.2.1/24", "xdp_polling": "1", "ack_timeout": "4ms"} {
		if _, err := driver().Probe(hal.Options{name: value}); !errors.Is(err, hal.ErrInvalid) || !strings.Contains(err.Error(), hal.Variable(name)) {
			t.Errorf("%s=%s gave %v", name, value, err)
		}
	}
}

func TestOnlyANamedInterfaceIsTaken(t *testing.T) {
	if inRig(t, "-hosts 1") {
		Says(Err(doorbell.Join(t.Context(), doorbell.WithDevice(""))), doorbell.ErrUnusable, "takes eth0 over only if DOORBELL_DEVICE names it")
		Says(Err(doorbell.Join(t.Context(), doorbell.WithOption("xdp_address", "192.0.2.9"))), doorbell.ErrUnusable, "does not have the address 192.0.2.9")
		job := Must(doorbell.Join(t.Context(), doorbell.WithBackend("")))
		defer job.Close()
		Expect(attached() == 0, "an XDP program is attached though the backend was not named")
	}
}

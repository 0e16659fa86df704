package main

import (
	"fmt"
	"os/exec"
	"strings"
	"testing"

	"github.com/doorbell/doorbell/internal/launch"
	"github.com/doorbell/doorbell/internal/testproc"
)

func shell(t *testing.T, flags, script string) *exec.Cmd {
	argv := append(testproc.Model(t, flags), "timeout", "100", "sh", "-ec", script)
	return exec.Command(argv[0], argv[1:]...)
}

func expect(t *testing.T, cmd *exec.Cmd, code int, wants ...string) {
	t.Helper()
	out, _ := cmd.CombinedOutput()
	for _, want := range wants {
		if text := strings.Join(strings.Fields(string(out)), " "); cmd.ProcessState.ExitCode() != code || !strings.Contains(text, want) {
			t.Errorf("%q: %v, and no %q in\n%s", cmd.Args, cmd.ProcessState, want, out)
		}
	}
}

func TestOtherPeoplesPrograms(t *testing.T) {
	for _, program := range []string{"ibv_devinfo", "ib_send_bw"} {
		if _, err := exec.LookPath(program); err != nil {
			testproc.Skip(t, "it needs ibverbs-utils and perftest")
		}
	}
	for _, release := range []string{"", "65"} {
		t.Run("rdma-core "+release, func(t *testing.T) {
			expect(t, shell(t, release+" -devices 2", "ibv_devinfo -v"), 0, "hca_id: efa_0", "hca_id: efa_1", "vendor_id: 0x1d0f", "PORT_ACTIVE", "max_msg_sz: 0x22e0", "fe80:0000:0000:0000:00ef:a0ff:fe00:0002")
			for _, run := range []string{"ib_send_bw -s 8928", "ib_read_bw -s 100000"} {
				port, free, err := launch.ReservePort()
				if err != nil {
					t.Fatal(err)
				}
				free()
				expect(t, shell(t, release+" -devices 2", fmt.Sprintf(`run="%s -c SRD -x 0 -n 300 -F -p %d"
					$run -d efa_0 >/dev/null &
					until grep -qi ":$(printf %%04x %[2]d) 0*:0000 0A" /proc/net/tcp /proc/net/tcp6; do kill -0 $!; sleep 0.02; done
					$run -d efa_1 127.0.0.1; wait $!`, run, port)), 0, "Connection type : SRD", strings.Fields(run)[2]+" 300 ")
			}
		})
	}
}

func TestHwprobe(t *testing.T) {
	hwprobe := testproc.BuildWithCgo(t, "cmd/hwprobe") + "/hwprobe"
	for _, c := range [][2]string{
		{"-generation write", `["get"]`}, // Debian's rdma-core has no writes
		{"65 -generation send", `[]`}, {"65 -generation READ", `["get"]`}, {"65", `["put","get","events"]`},
	} {
		t.Run(c[0], func(t *testing.T) {
			expect(t, shell(t, c[0], hwprobe+" list --json; "+hwprobe+" check --backend efa"), 0,
				`"name":"efa_0","backend":"efa","usable":true,"reason":"","advice":"","numa_node":null,"native":`+c[1], "All is right between 2 ranks over efa.")
		})
	}
	t.Run("without root", func(t *testing.T) {
		expect(t, testproc.Unprivileged(shell(t, "", "[ $(id -u) != 0 ]; grep CapEff /proc/self/status; "+hwprobe+" check --backend efa")), 0, "CapEff: 0000000000000000", "All is right")
	})
	t.Run("without cgo", func(t *testing.T) {
		expect(t, shell(t, "", testproc.Build(t, "cmd/hwprobe")+"/hwprobe list"), 0, "efa_0 efa active 100 Gb/s - no: libefa is C")
	})
}

func TestCommand(t *testing.T) {
	efasim := testproc.Model(t, "")[0]
	expect(t, exec.Command(efasim, "--", "sh", "-c", "ls /sys/class/infiniband /sys/class/net/lo/ /dev/urandom; exit 7"), 7, "efa_0", "mtu")
	expect(t, exec.Command(efasim, "sh", "-c", "echo bye; kill $$"), 143, "bye")
	expect(t, exec.Command(efasim, "--", "nonesuch"), 127, "nonesuch")
	expect(t, exec.Command(efasim, "-generation", "4", "true"), exitModel, "it takes send, read or write")
	expect(t, exec.Command(efasim, efasim, "true"), exitModel, "within itself")
	expect(t, exec.Command(efasim, efasim, "cut", "efa_1"), exitModel, `no device "efa_1"`)
	expect(t, exec.Command(efasim, "cut"), exitModel, "only within efasim")
}

package main

import (
	"bytes"
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/doorbell/doorbell/internal/testproc"
)

// prelude gives the guests' scripts their helpers. The programs are in the current folder.
const prelude = `set -eE
trap 'echo "failed: $BASH_COMMAND"' ERR
run() { program=$1; shift; echo "== $SECONDS s: $program"; ./$program.test -test.timeout 8m "$@"; }
layers() { # through the API that it names
	local -x DOORBELL_TEST_API=$1
	local briefly=(-test.short -test.skip 'NeverComes|32Bits|Flood|LocalAndRemote|Nonsense|Buckets|Damaged')
	for layer in events am tag queue coll; do run $layer "${briefly[@]}"; done
	run dma "${briefly[@]}" -rapid.checks 3
}
has() { local out; out=$(cat); [[ $out == *"$1"* ]] || { echo "no $1 in: $out"; false; }; }
job() { # runs hwprobe check as two ranks of four
	for rank in $GUEST $((GUEST + 2)); do
		RANK=$rank WORLD_SIZE=4 MASTER_ADDR=192.0.2.1 DOORBELL_TOKEN=test ./hwprobe check --json "$@" >$TMPDIR/$rank &
		pids="${pids-} $!"
	done
	for pid in $pids; do wait $pid || { cat $TMPDIR/$GUEST; return 1; }; done
	pids=
}
says() { [ $GUEST = 1 ] || has "$1" <$TMPDIR/0; }
`

var boots = []struct{ name, flags, script string }{
	{"one guest", "", `
		./hwprobe list --json | has '"name":"rxe0","backend":"verbs","usable":true'
		./hwprobe list --json | has '"gid_index":1'
		./hwprobe check --json --backend verbs --device RXE0 | has '"backends":["verbs"]'
		./plain/hwprobe list | has 'without cgo'

		cat >$TMPDIR/poor <<-END
			ulimit -l 64
			setpriv --reuid 65534 --regid 65534 --clear-groups ./hwprobe check "\$@" 2>&1
		END
		sh $TMPDIR/poor --backend verbs | has 'locked memory (ulimit -l) is 64 KiB'
		[ -z "$(sh $TMPDIR/poor | grep -v -e '^ok ' -e 'All is right between 2 ranks over shm' || true)" ]

		unshare -m sh -c 'mount --bind /dev/null $(realpath /usr/lib/*/libibverbs.so.1); ./hwprobe list' | has 'apt-get install libibverbs1'

		run verbs -test.skip 'LinkGoesDown|HostDies|AsARealNIC|Conformance/one'
		run verbs -test.run 'AsARealNIC/one'
		export DOORBELL_BACKEND=verbs
		layers worker
		run doorbell -test.run 'KilledWith|NobodyIsLeft|StoppedPeer|IdleJob|NoAllocationPerOperation/^window_(8|70000)$/shared'`},

	// With no backend named, ranks in one guest use shm and the others verbs.
	{"two guests with different MTUs", "-guests 2 -mtu 1500,9000", `
		job; says '"ranks":4,"backends":["shm","verbs"]'
		job --backend verbs; says '"ranks":4,"backends":["verbs"]'
		run verbs -test.run Conformance
		run doorbell -test.run 'SizesAroundAnMTU'
		layers shared
		run verbs -test.run HostDies`},

	{"loss and reordering", "-guests 2", `
		tc qdisc add dev eth0 root netem loss 1% delay 1ms reorder 99%
		export DOORBELL_ACK_TIMEOUT=15 # for a shorter test
		run doorbell -test.run 'SizesAroundAnMTU'
		run dma -test.run 'AtomicsSumExactly/device/worker'
		[ "$(cat /sys/class/infiniband/rxe0/ports/1/hw_counters/out_of_seq_request)" -gt 0 ]
		tc qdisc del dev eth0 root
		unset DOORBELL_ACK_TIMEOUT
		run verbs -test.run LinkGoesDown`},
}

func TestRig(t *testing.T) {
	if os.Getenv("DOORBELL_TEST_ALL") == "" {
		testproc.Skip(t, "it boots guests for some minutes; make test runs it")
	}
	bin := testproc.Build(t, "rig/softroce")
	for _, args := range [][]string{
		{"CGO_ENABLED=0", "go", "build", "-o", bin + "/plain/", "./cmd/hwprobe"},
		{"go", "build", "-o", bin, "./cmd/hwprobe"},
		{"go", "test", "-c", "-tags", "rdma", "-o", bin, ".", "./hal/verbs", "./events", "./am", "./tag", "./queue", "./dma", "./coll"},
	} {
		cmd := exec.Command("env", args...)
		cmd.Dir = "../.."
		if out, err := cmd.CombinedOutput(); err != nil {
			t.Fatalf("%v\n%s", err, out)
		}
	}
	t.Chdir(bin)

	t.Run("output, exit code, ranks and quoting", func(t *testing.T) {
		var stdout, stderr bytes.Buffer
		cmd := exec.Command("./softroce", "-n", "2", "sh", "-c", `echo "$RANK/$WORLD_SIZE $1"; echo oops >&2; sleep $RANK; exit $((RANK * 7))`, "sh", "it's $x")
		cmd.Stdout, cmd.Stderr = &stdout, &stderr
		if _ = cmd.Run(); cmd.ProcessState.ExitCode() != 7 || !strings.Contains(stdout.String(), "1/2 it's $x\n") || strings.Count(stderr.String(), "oops") != 2 {
			t.Errorf("%v\n%s%s", cmd.ProcessState, &stdout, &stderr)
		}
	})
	for _, b := range boots {
		t.Run(b.name, func(t *testing.T) {
			cmd := exec.Command("./softroce", append(strings.Fields(b.flags), "-timeout", "10m", "bash", "-c", prelude+b.script)...)
			cmd.Stdout = t.Output()
			cmd.Stderr = cmd.Stdout
			if err := cmd.Run(); err != nil {
				t.Error(err)
			}
		})
	}
}

func TestVagrantfile(t *testing.T) {
	if _, err := exec.LookPath("vagrant"); err != nil {
		testproc.Skip(t, "it needs Vagrant")
	}
	cmd := exec.Command("vagrant", "validate", "--ignore-provider")
	cmd.Dir = "../.."
	cmd.Env = append(os.Environ(), "VAGRANT_CHECKPOINT_DISABLE=1", "VAGRANT_HOME="+t.TempDir(), "VAGRANT_DOTFILE_PATH="+t.TempDir())
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Errorf("%v\n%s", err, out)
	}
}

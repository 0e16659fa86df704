package hwprobe

import (
	"bytes"
	"encoding/json"
	"fmt"
	"net"
	"os/exec"
	"slices"
	"strings"
	"testing"

	"github.com/doorbell/doorbell/internal/either"
	. "github.com/doorbell/doorbell/internal/testjob"
	"github.com/doorbell/doorbell/internal/testproc"
)

func decode[T any](t *testing.T, cmd *exec.Cmd) (objects []T) {
	t.Helper()
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil || stderr.Len() > 0 {
		t.Fatalf("%v: %v\n%s%s", cmd.Args, err, out, &stderr)
	}
	for line := range bytes.Lines(out) {
		var object T
		if err := json.Unmarshal(line, &object); err != nil {
			t.Fatalf("%v in %q", err, line)
		}
		objects = append(objects, object)
	}
	return objects
}

func TestCommand(t *testing.T) {
	bin := testproc.Build(t, "cmd/hwprobe", "cmd/doorbell-run")
	command := func(ranks int, args string) *exec.Cmd {
		argv := append([]string{bin + "/hwprobe"}, strings.Fields(args)...)
		if ranks > 0 {
			argv = append([]string{bin + "/doorbell-run", "-n", fmt.Sprint(ranks)}, argv...)
		}
		return testproc.Unprivileged(exec.Command(argv[0], argv[1:]...))
	}

	t.Run("list", func(t *testing.T) {
		devices := decode[struct{ Devices []listedDevice }](t, command(0, "list --json"))[0].Devices
		if d := devices[0]; d.Name != "shm" || d.Backend != "shm" || !d.Usable || d.Ports == nil {
			t.Errorf("the first device is %+v", d)
		}
	})

	t.Run("doctor without rights", func(t *testing.T) {
		if d := decode[diagnosis](t, command(0, "doctor --json --interval 1ms shm lo"))[0]; !d.OK || len(d.Findings) > 0 {
			t.Errorf("it finds %+v", d)
		}
	})

	t.Run("check", func(t *testing.T) {
		for ranks, want := range map[int]int{0: 2, 1: 1, 3: 3, 16: 16} {
			got := decode[checkReport](t, command(ranks, "check --json --backend SHM"))
			if len(got) != 1 || !got[0].OK || got[0].Ranks != want || !slices.Equal(got[0].Backends, []string{"shm"}) || len(got[0].Checks) != 2*len(checkSteps) {
				t.Errorf("%d ranks reported %+v", ranks, got)
			}
		}
	})

	t.Run("check with ranks started by hand, the last first", func(t *testing.T) {
		host, port, _ := strings.Cut(Master(t), ":")
		rank := func(n int) *exec.Cmd {
			cmd := command(0, "check --json")
			cmd.Env = []string{fmt.Sprint("RANK=", n), "WORLD_SIZE=2", "MASTER_ADDR=" + host, "MASTER_PORT=" + port, "DOORBELL_TOKEN=x", "GOMAXPROCS=1"}
			cmd.SysProcAttr = nil // a port that root has reserved is root's
			return cmd
		}
		second := rank(1)
		var said bytes.Buffer
		second.Stdout = &said
		OK(second.Start())
		if got := decode[checkReport](t, rank(0)); second.Wait() != nil || !got[0].OK || said.Len() > 0 {
			t.Errorf("rank 0 reported %+v, and rank 1 %q", got, &said)
		}
	})

	t.Run("bench", func(t *testing.T) {
		var all []string
		for _, k := range benchKinds {
			all = append(all, k.name)
		}
		every := " --case " + strings.Join(all, ",")
		for _, c := range []struct {
			ranks int
			args  string
			cases int
		}{
			{0, "", len(headline)},
			{3, "--api worker" + every, len(all)},
			{0, "--api Shared --offset 3 --registered --case put-bw,get-bw,queue-bw,tag-bw,am-rate,strided3-bw/3,vector-bw", 7},
			{0, "--api shared --registered" + every, len(all)},
			{0, "--api shared --goroutines 8 --case put-rate,get-bw/1k,queue-rate/100", 3},
		} {
			results := decode[benchResult](t, command(c.ranks, "bench --json --time 5ms "+c.args))
			if len(results) != c.cases {
				t.Errorf("%q gave %d results", c.args, len(results))
			}
			for _, r := range results {
				if r.Value <= 0 || r.Backend != "shm" || r.Unit != Must(parseCases(r.Case, nil))[0].unit || (r.API == "worker") == strings.Contains(c.args, "hared") {
					t.Errorf("%q gave %+v", c.args, r)
				}
			}
		}
	})

	t.Run("mistakes", func(t *testing.T) {
		taken := Must(net.Listen("tcp", "127.0.0.1:0"))
		defer taken.Close()
		onTaken := "check --listen " + taken.Addr().String()
		for args, want := range map[string]string{
			onTaken:                       "address already in use",
			"check --backend nonesuch":    "this program has shm",
			"check --device \x1b[31m":     `\x1b[31m`,
			"bench --case nonesuch":       "put-rate, put-bw",
			"bench --case put-bw/lots":    "such as 65536 or 64k",
			"bench --case fadd-lat/4":     "only fadd-lat/8",
			"bench --api both":            "worker and shared",
			"bench --goroutines 2":        "--api shared",
			"check --backend shm,AFXDP":   "needs two hosts",
			"trace --device nonesuch":     "there are shm, ",
			"trace --device lo":           "no Ethernet interface",
			"list lo":                     "hwprobe show lo",
			"snapshot":                    "one new folder",
			"show nonesuch":               "there are shm, ",
			"doctor --backend x":          "this program has shm",
			"doctor --ignore mtu,pcilink": `"pcilink"; there are errors-rising, memlock`,
			"watch shm":                   "have counters",
			"watch --interval 0":          "above zero",
			"lst":                         "there are list, show",
			"check localhost":             "DOORBELL_TOKEN is not set",
			"check --listen :99999":       "no port from 1",
			"trace --read /no/such/file":  "no such file",
			"list --sysfs /no/such/tree":  "no such file",
		} {
			out, err := command(0, args).CombinedOutput()
			if err == nil || !strings.Contains(string(out), want) || bytes.Count(out, []byte("\n")) != 1 || bytes.Contains(out, []byte("\x1b")) {
				t.Errorf("%q: %v\n%s", args, err, out)
			}
		}
	})
}

func TestSizesAsPeopleTypeThem(t *testing.T) {
	for _, text := range []string{"put-bw/65536", "PUT-BW/64k", "put-bw/64K", " put-bw / 64 KiB\r", "put-bw/64kB", "put-bw/0.0625MiB", "put-bw/65536B"} {
		if c, err := parseCases(text, nil); err != nil || fmt.Sprint(c) != "[put-bw/65536]" {
			t.Errorf("%q is %v, %v", text, c, err)
		}
	}
	for text, want := range map[string]string{"0..4": "[0 1 2 4]", "1K - 3k": "[1024 2048 3072]", "8..8": "[8]", "1.5k..1.5KiB": "[1536]", "8.0": "[8]"} {
		if sizes, err := parseSizes(text); err != nil || fmt.Sprint(sizes) != want {
			t.Errorf("%q is %v, %v", text, sizes, err)
		}
	}
	for _, text := range []string{"put-bw/8..4", "put-bw/8..", "put-bw/", "put-bw/-1", "put-bw/2g", "put-bw/1e99", "put-bw/1.5", "put-bw/0.5 B", "put-bw/1..2.5", "barrier/8"} {
		if c, err := parseCases(text, nil); err == nil {
			t.Errorf("%q is %v", text, c)
		}
	}
}

// One rank finds a byte changed, as it would over a backend that corrupts data.
func TestCheckCanFail(t *testing.T) {
	Run(t, 2, func(r *Rank) {
		var report checkReport
		err := report.run(r.Ctx, &checker{job: r.Job, api: Must(either.New(r.Job, either.Shared))}, func(c *checker) error {
			win := Must(r.NewWindow(r.Ctx, checkSpan))
			if r.Rank() == 1 {
				win.Bytes()[checkWords] = 1
			}
			return c.memory(win.At(c.next()), win.Bytes())
		})
		Expect(err != nil && strings.Contains(err.Error(), "rank 1: a put of 0 bytes wrote outside"), "got %v", err)
	})
}

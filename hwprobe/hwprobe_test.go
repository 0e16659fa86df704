package hwprobe

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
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
				if r.Value <= 0 || r.Backend != "shm" || r.Unit != Must(parseCase(r.Case)).unit || (r.API == "worker") == strings.Contains(c.args, "hared") {
					t.Errorf("%q gave %+v", c.args, r)
				}
			}
		}
	})

	t.Run("mistakes", func(t *testing.T) {
		for args, want := range map[string]string{
			"check --backend nonesuch":   "this program has shm",
			"check --device \x1b[31m":    `\x1b[31m`,
			"bench --case nonesuch":      "put-rate, put-bw",
			"bench --case put-bw/lots":   "such as 65536 or 64k",
			"bench --case fadd-lat/4":    "only fadd-lat/8",
			"bench --api both":           "worker and shared",
			"bench --goroutines 2":       "--api shared",
			"check --backend shm,AFXDP":  "needs two hosts",
			"trace --device nonesuch":    "no Ethernet interface",
			"trace --read /no/such/file": "no such file",
			"list --sysfs /no/such/tree": "no such file",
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
		if c, err := parseCase(text); err != nil || c.String() != "put-bw/65536" {
			t.Errorf("%q is %v, %v", text, c, err)
		}
	}
	for _, text := range []string{"put-bw/", "put-bw/-1", "put-bw/2g", "put-bw/1e99", "barrier/8"} {
		if c, err := parseCase(text); err == nil {
			t.Errorf("%q is %v", text, c)
		}
	}
}

func TestSavedTree(t *testing.T) {
	tree := t.TempDir()
	for name, content := range map[string]string{
		"mlx5_0/ports/1/state":             "4: ACTIVE\n",
		"mlx5_0/ports/1/rate":              "2.5 Gb/sec (1X SDR)\n",
		"mlx5_0/ports/1/link_layer":        "Ethernet\n",
		"mlx5_0/ports/1/gids/0":            "fe80:0000:0000:0000:0202:c9ff:fe00:0001\n",
		"mlx5_0/ports/1/gids/1":            "0000:0000:0000:0000:0000:ffff:c000:0201\n",
		"mlx5_0/ports/1/gid_attrs/types/1": "RoCE v2\n",
		"mlx5_0/ports/2/rate":              "",
		"odd\x1b\"name/device/modalias":    "pci:v00001D0Fd0000EFA1sv00001D0F\n",
	} {
		path := filepath.Join(tree, "class/infiniband", name)
		OK(os.MkdirAll(filepath.Dir(path), 0o755))
		OK(os.WriteFile(path, []byte(content), 0o644))
	}
	devices := Must(list(tree))
	const want = `[{"number":1,"state":"active","rate_gbps":2.5,"gid_index":1,"rnr_count":null},{"number":2,"state":null,"rate_gbps":null,"gid_index":null,"rnr_count":null}]`
	if got := string(Must(json.Marshal(devices[0].Ports))); got != want || devices[0].Backend != "verbs" || devices[1].Backend != "efa" || devices[0].Usable {
		t.Errorf("the ports are %s, of %+v", got, devices)
	}
	var table strings.Builder
	if OK(printDevices(&table, devices)); strings.Contains(table.String(), "\x1b") || !strings.Contains(table.String(), "active 2.5 Gb/s, unknown") {
		t.Errorf("the table is %q", table.String())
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

package ibv

import (
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strings"
	"testing"

	"github.com/doorbell/doorbell/internal/testproc"
)

var (
	constant  = regexp.MustCompile(`(?m)^\tDB_(\w+) =.*?(rdma-core 46)?( \*/)?$`)
	structure = regexp.MustCompile(`(?ms)^struct db_(\w+) \{\n(.*?)^\};`)
	field     = regexp.MustCompile(`(?m)^\t[^\t}].*?(?:\(\*(\w+)\).*|[ *](\w+)(?:\[\d+\])?);$`)
)

// assertions returns C that compiles only if abi agrees with the real header.
func assertions(abi string, old bool) (source string, count int) {
	lines := []string{"#include <infiniband/efadv.h>", abi}
	same := func(format string, args ...any) {
		ours := fmt.Sprintf(format, args...)
		theirs := strings.NewReplacer("db_efadv", "efadv", "DB_EFADV", "EFADV", "db_", "ibv_", "DB_", "IBV_").Replace(ours)
		lines = append(lines, fmt.Sprintf("_Static_assert((long)%s == (long)%s, %q);", ours, theirs, ours))
	}
	for _, m := range constant.FindAllStringSubmatch(abi, -1) {
		if m[2] == "" || !old {
			same("DB_%s", m[1])
		}
	}
	for _, m := range structure.FindAllStringSubmatch(abi, -1) {
		var names []string
		for _, f := range field.FindAllStringSubmatch(m[2], -1) {
			names = append(names, f[1]+f[2])
		}
		if m[1] == "send_wr" {
			names = append(names, strings.Fields("wr.rdma.remote_addr wr.rdma.rkey wr.atomic.remote_addr wr.atomic.compare_add wr.atomic.swap wr.atomic.rkey")...)
		}
		for _, name := range names {
			if name[0] != '_' {
				same("offsetof(struct db_%s, %s)", m[1], name)
				same("sizeof(((struct db_%s *)0)->%s)", m[1], name)
			}
		}
		switch names[len(names)-1] {
		case "_more":
		case "_grows":
			lines = append(lines, fmt.Sprintf(`_Static_assert(sizeof(struct db_%s) >= sizeof(struct ibv_%[1]s), "room");`, m[1]))
		default:
			same("sizeof(struct db_%s)", m[1])
		}
	}
	return strings.Join(lines, "\n"), len(lines) - 2
}

func TestDeclarationsMatchTheRealHeaders(t *testing.T) {
	abi, err := os.ReadFile("abi.h")
	if err != nil {
		t.Fatal(err)
	}
	for release, include := range map[string]string{"Debian's rdma-core": "/usr/include", "rdma-core 65": os.Getenv("DOORBELL_TEST_RDMA65") + "/include"} {
		for _, compiler := range []string{"x86_64-linux-gnu-gcc", "aarch64-linux-gnu-gcc"} {
			t.Run(release+", "+compiler, func(t *testing.T) {
				if _, err := os.Stat(include + "/infiniband/verbs.h"); err != nil && release == "rdma-core 65" {
					testproc.SkipWithoutMicromamba(t)
				} else if _, missing := exec.LookPath(compiler); err != nil || missing != nil {
					testproc.Skip(t, "it needs libibverbs-dev and %s", compiler)
				}
				source, count := assertions(string(abi), include == "/usr/include")
				if count < 300 {
					t.Fatalf("only %d assertions were made", count)
				}
				// The target's own libc comes first, and rdma-core's folders before the system's copy.
				dir := t.TempDir()
				for _, name := range []string{"/infiniband", "/rdma"} {
					if _, err := os.Stat(include + name); err == nil {
						if err := os.Symlink(include+name, dir+name); err != nil {
							t.Fatal(err)
						}
					}
				}
				compile := func(source string) ([]byte, error) {
					cmd := exec.Command(compiler, "-I", dir, "-fsyntax-only", "-x", "c", "-")
					cmd.Stdin = strings.NewReader(source)
					return cmd.CombinedOutput()
				}
				if out, err := compile(source); err != nil {
					t.Errorf("%v\n%s", err, out)
				}
				if _, err := compile(strings.Replace(source, "_before[11]", "_before[12]", 1)); err == nil {
					t.Error("a wrong offset went unnoticed")
				}
			})
		}
	}
}

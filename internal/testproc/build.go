package testproc

import (
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"
)

const module = "github.com/doorbell/doorbell/"

// Build builds packages of this module without cgo, into a folder that any user can read.
func Build(t testing.TB, packages ...string) (dir string) { t.Helper(); return build(t, "0", packages) }

// BuildWithCgo is Build for programs that use rdma-core.
func BuildWithCgo(t testing.TB, packages ...string) (dir string) {
	t.Helper()
	return build(t, "1", packages)
}

func build(t testing.TB, cgo string, packages []string) (dir string) {
	t.Helper()
	dir = t.TempDir()
	if err := os.Chmod(filepath.Dir(dir), 0o755); err != nil {
		t.Fatal(err)
	}
	cmd := exec.Command("go", "build", "-o", dir)
	for _, p := range packages {
		cmd.Args = append(cmd.Args, module+p)
	}
	cmd.Env = append(os.Environ(), "CGO_ENABLED="+cgo)
	if out, err := cmd.CombinedOutput(); err != nil {
		t.Fatalf("%v\n%s", err, out)
	}
	return dir
}

// Unprivileged has cmd run as nobody if this process is root.
func Unprivileged(cmd *exec.Cmd) *exec.Cmd {
	if os.Geteuid() == 0 {
		cmd.Dir, cmd.SysProcAttr = "/", &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: 65534, Gid: 65534}}
	}
	return cmd
}

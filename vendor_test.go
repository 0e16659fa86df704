package doorbell_test

import (
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	. "github.com/doorbell/doorbell/internal/testjob"
)

// It writes the page's files and runs its commands. Only the module's source is this checkout.
func TestABackendInAnotherModuleByTheManual(t *testing.T) {
	dir, script := t.TempDir(), ""
	for _, block := range regexp.MustCompile("(?s)```(go|sh)\n(.*?)```").FindAllStringSubmatch(string(Must(os.ReadFile("docs/backends.md"))), -1) {
		if block[1] == "sh" {
			script += block[2] + `go mod edit -replace "$MODULE=$CHECKOUT"` + "\n"
			continue
		}
		name, _, _ := strings.Cut(strings.TrimPrefix(block[2], "// File "), "\n")
		OK(os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o755))
		OK(os.WriteFile(filepath.Join(dir, name), []byte(block[2]), 0o644))
	}
	cmd := exec.Command("sh", "-ec", script)
	cmd.Dir, cmd.Env = dir, append(os.Environ(), "MODULE="+module, "CHECKOUT="+Must(os.Getwd()), "DOORBELL_BACKEND=")
	out, err := cmd.CombinedOutput()
	if err != nil || !regexp.MustCompile(`(?s)ok\s+example.com/acme.*acme0\s+acme .*yes.*All is right between 2 ranks over acme`).Match(out) {
		t.Errorf("%v\n%s", err, out)
	}
}

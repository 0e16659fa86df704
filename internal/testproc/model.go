package testproc

import (
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

// Model returns the start of a command that runs the rest under rig/efasim with the flags. With
// "65" among them, that is on rdma-core 65 and not the system's.
func Model(t *testing.T, flags string) []string {
	t.Helper()
	efasim := Build(t, "rig/efasim") + "/efasim"
	if libraries, _ := filepath.Glob("/usr/lib/*/libefa.so.1"); len(libraries) == 0 {
		Skip(t, "it needs ibverbs-providers")
	} else if out, err := exec.Command(efasim, "true").CombinedOutput(); err != nil {
		Skip(t, "the model cannot run: %s", out)
	}
	words := strings.Fields(flags)
	command := slices.Concat([]string{efasim}, slices.DeleteFunc(slices.Clone(words), func(w string) bool { return w == "65" }), []string{"--"})
	if !slices.Contains(words, "65") {
		return command
	}
	root := os.Getenv("DOORBELL_TEST_RDMA65")
	if _, err := os.Stat(root + "/lib/libibverbs/libefa-rdmav65.so"); err != nil {
		SkipWithoutMicromamba(t)
	}
	return append(command, "env", "LD_LIBRARY_PATH="+root+"/lib", "PATH="+root+"/bin:"+os.Getenv("PATH"))
}

// OnModel reports whether the test runs on the EFA model. If not, it runs it there, with each of the sets of flags.
func OnModel(t *testing.T, flags ...string) bool {
	t.Helper()
	if os.Getenv("EFASIM") != "" {
		return true
	}
	for _, f := range flags {
		rerun(t, Model(t, f))
	}
	return false
}

// Order has the model make or mend a fault.
func Order(t *testing.T, words ...string) {
	t.Helper()
	if out, err := exec.Command(os.Getenv("EFASIM"), words...).CombinedOutput(); err != nil {
		t.Errorf("%v: %s", err, out)
	}
}

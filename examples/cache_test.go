package examples

import (
	"bufio"
	"bytes"
	"os/exec"
	"strings"
	"testing"

	. "github.com/doorbell/doorbell/internal/testjob"
	"github.com/doorbell/doorbell/internal/testproc"
)

func TestCache(t *testing.T) {
	cache := testproc.Build(t, "examples/cache") + "/cache"
	t.Setenv("DOORBELL_TOKEN", "test")
	server := exec.CommandContext(t.Context(), cache, "serve", "127.0.0.1:0")
	said := bufio.NewReader(Must(server.StderrPipe()))
	OK(server.Start())
	t.Cleanup(func() { _ = server.Wait() }) // it has been killed
	address := strings.TrimSpace(strings.TrimPrefix(Must(said.ReadString('\n')), "serving at "))

	for i, backend := range []string{"shm", "tcp"} {
		t.Setenv("DOORBELL_BACKEND", backend)
		value := Pattern(100_000, i)
		set := exec.Command(cache, "set", address, "key")
		set.Stdin = bytes.NewReader(value)
		OK(set.Run())
		Expect(bytes.Equal(Must(exec.Command(cache, "get", address, "key").Output()), value), "the value differs over %s", backend)
	}
	out, err := exec.Command(cache, "get", address, "other").CombinedOutput()
	Expect(err != nil && string(out) == "not in the cache\n", "%v: %s", err, out)
	line := Must(said.ReadString('\n'))
	Expect(strings.Contains(line, "it has hung up"), "the server says %q", line)
}

// Package release_test gets doorbell in the two ways that a user does, and runs a job with each.
package release_test

import (
	"debug/buildinfo"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"testing"

	. "github.com/doorbell/doorbell/internal/testjob"
	"github.com/doorbell/doorbell/internal/testproc"
)

const (
	module  = "github.com/doorbell/doorbell"
	version = "v0.99.0"

	// publish makes a repository of the checkout's files as they are. It does not use the checkout's
	// own, which may be missing, behind, or another user's.
	publish = `git init -q --bare origin
		git -C "$CHECKOUT" --git-dir "$PWD/origin" --work-tree . add -A
		git -C origin tag $TAG $(git -C origin -c user.name=test -c user.email=test@example.com commit-tree -m all $(git -C origin write-tree))
	`

	// isolate keeps the made-up version out of the user's module cache, from which it fills one of its own.
	isolate = `export GOPROXY="file://$(go env GOMODCACHE)/cache/download" GONOPROXY=none GOSUMDB=off
		export GOMODCACHE="$PWD/modules" GOFLAGS=-modcacherw
	`
)

// shell runs a script in dir, after publish and isolate, and checks that it prints each of wants.
func shell(t *testing.T, dir, script string, wants ...string) {
	t.Helper()
	for _, program := range []string{"git", "make"} {
		if _, err := exec.LookPath(program); err != nil {
			testproc.Skip(t, "it needs %s", program)
		}
	}
	cmd := exec.CommandContext(t.Context(), "sh", "-exc", publish+isolate+script)
	cmd.Dir, cmd.Env = dir, append(slices.DeleteFunc(os.Environ(), func(v string) bool { return strings.HasPrefix(v, "GIT_") }),
		"GIT_CONFIG_GLOBAL="+dir+"/gitconfig", "GIT_CONFIG_NOSYSTEM=1", "GIT_ALLOW_PROTOCOL=file", "GOWORK=off", "MAKEFLAGS=",
		"DOORBELL_BACKEND=shm", "MODULE="+module, "TAG="+version, "CHECKOUT="+Must(filepath.Abs("../..")))
	out, err := cmd.CombinedOutput()
	if err != nil || slices.ContainsFunc(wants, func(want string) bool { return !strings.Contains(string(out), want) }) {
		t.Fatalf("%v, or not all of %q in\n%s", err, wants, out)
	}
}

// With -trimpath, the build cache serves whatever the folder.
func TestAModuleThatRequiresIt(t *testing.T) {
	shell(t, t.TempDir(), `git config --global "url.file://$PWD/origin.insteadOf" https://$MODULE
		export GOPRIVATE=$MODULE GONOPROXY=$MODULE GOFLAGS="$GOFLAGS -trimpath -buildvcs=false"
		mkdir user; cd user
		cp "$CHECKOUT/examples/hello/main.go" .
		go mod init example.com/user
		go get $MODULE@$TAG
		go get -tool $MODULE/cmd/doorbell-run@$TAG
		go build
		go version -m user
		go tool doorbell-run -n 3 ./user`,
		"dep\t"+module+"\t"+version, `rank 0 holds "hello from rank 2"`, "3 greetings in all")
}

func TestTheArchive(t *testing.T) {
	dir, name := t.TempDir(), "doorbell-"+version+"-linux-"+runtime.GOARCH
	shell(t, dir, `git clone -q -b $TAG origin clone
		unset VERSION
		CGO_ENABLED=$(go env CGO_ENABLED) make -C clone dist
		test -z "$(git -C clone status --porcelain)"
		mv clone/dist .; rm -rf clone; cd dist
		sha256sum -c SHA256SUMS
		tar -xzf *.tar.gz; cd `+name+`
		ls LICENSE README.md docs/guide.md licenses/golang.org/x/sys/LICENSE
		env -i PATH="$PWD/bin" DOORBELL_BACKEND=shm doorbell-run -n 3 hwprobe check`,
		"All is right between 3 ranks over shm")
	for _, command := range []string{"hwprobe", "doorbell-run"} {
		info := Must(buildinfo.ReadFile(filepath.Join(dir, "dist", name, "bin", command)))
		if info.Main.Version != version || !strings.Contains(info.String(), "-trimpath=true") {
			t.Errorf("%s was built as\n%v", command, info)
		}
	}
}

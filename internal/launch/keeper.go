package launch

import (
	"bytes"
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

const keeperVariable = "DOORBELL_RUN_KEEPER"

var isKeeper bool

// keep runs this program again as a keeper and returns its exit code, except in
// the keeper, where it returns that of run. Whichever of the two is killed
// outright, the other ends the job's processes.
//
// The keeper has a session of its own. So a terminal's signals reach each rank
// once, by way of this process, and rank 0 can read the terminal from its own group.
func keep(run func() int) (int, error) {
	if _, isKeeper = os.LookupEnv(keeperVariable); isKeeper {
		_ = os.Unsetenv(keeperVariable) // the name is valid
		return run(), nil
	}
	cmd := command(os.Args)
	cmd.Path, cmd.Err = "/proc/self/exe", nil
	cmd.Env = append(os.Environ(), keeperVariable+"=1")
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Pdeathsig: orphaned}
	code, err := supervise([]*exec.Cmd{cmd}, unix.SIGTSTP, false)
	if cmd.Process != nil {
		err = nil // the keeper has said what happened
	}
	return code, err
}

// killDescendants kills this process's children until it has none. As it is a
// subreaper, their own children then become its own, wherever they have moved.
func killDescendants() {
	for {
		if _, err := unix.Wait4(-1, nil, unix.WNOHANG, nil); errors.Is(err, unix.ECHILD) {
			return
		}
		var killed []int
		for _, pid := range children() {
			if unix.Kill(pid, unix.SIGKILL) == nil {
				killed = append(killed, pid)
			}
		}
		if len(killed) == 0 {
			return // what is left belongs to another user
		}
		for _, pid := range killed {
			_, _ = unix.Wait4(pid, nil, 0, nil)
		}
	}
}

func children() (pids []int) {
	self := strconv.Itoa(os.Getpid())
	paths, _ := filepath.Glob("/proc/[0-9]*/stat") // the pattern is well formed
	for _, path := range paths {
		// The state and the parent follow the name, which may hold any character.
		stat, _ := os.ReadFile(path) // it may just have ended
		if fields := bytes.Fields(stat[bytes.LastIndexByte(stat, ')')+1:]); len(fields) > 1 && string(fields[1]) == self {
			pid, _ := strconv.Atoi(filepath.Base(filepath.Dir(path)))
			pids = append(pids, pid)
		}
	}
	return pids
}

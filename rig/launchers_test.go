package rig_test

import (
	"os"
	"os/exec"
	"testing"

	"github.com/doorbell/doorbell/internal/testjob"
	"github.com/doorbell/doorbell/internal/testproc"
)

const (
	mpirun = "mpirun.openmpi --allow-run-as-root --oversubscribe -n 3 "

	// Hydra starts its proxies with this, as it would with ssh. No host can resolve another's name.
	acrossHosts = `printf '#!/bin/sh\nexec hosts on "$@"\n' >$TMPDIR/rsh; chmod +x $TMPDIR/rsh
		ip link add docker0 up type veth; ip address add 172.17.0.1/16 dev docker0
		mpiexec.mpich -launcher rsh -launcher-exec $TMPDIR/rsh -localhost 192.0.2.1 -hosts 192.0.2.1:2,192.0.2.2:2 -n 4 `
)

func TestLaunchers(t *testing.T) {
	testjob.Root(t)
	for _, program := range []string{"nft", "srun", "mpiexec.mpich", "mpirun.openmpi"} {
		if _, err := exec.LookPath(program); err != nil {
			testproc.Skip(t, "it needs %s", program)
		}
	}
	path := testproc.Build(t, "cmd/doorbell-run", "internal/testjob/rank") + ":" + testjob.Must(os.Getwd())
	for _, c := range []onHosts{
		{name: "Slurm", flags: "-hosts 1", want: "4 ranks are right over shm\n3 ranks are right", script: `slurm bash -ec '
			srun -n 2 rank allreduce 2>&1 | grep "MASTER_ADDR is not set"
			srun -n 4 --mpi=pmi2 rank allreduce
			MASTER_ADDR=127.0.0.1 DOORBELL_TOKEN=test srun -n 3 rank allreduce'`},
		{name: "mpiexec, and Join twice", flags: "-hosts 1", want: "3 ranks are right over shm\n3 ranks", script: "mpiexec.mpich -n 3 rank allreduce alltoall"},
		{name: "mpiexec with a port", flags: "-hosts 1", want: "3 ranks are right", script: "hostname localhost; mpiexec.mpich -pmi-port -n 3 rank allreduce"},
		{name: "mpiexec with one rank", flags: "-hosts 1", want: "1 ranks are right", script: "mpiexec.mpich -n 1 rank allreduce"},
		{name: "mpiexec across hosts", flags: "-first", want: "4 ranks are right over tcp", script: acrossHosts + "rank alltoall"},
		{name: "mpirun", flags: "-hosts 1", want: "3 ranks are right", script: `
			MASTER_ADDR=127.0.0.1 ` + mpirun + `rank allreduce 2>&1 | grep 'DOORBELL_TOKEN is not set'
			` + mpirun + `-x MASTER_ADDR=127.0.0.1 -x DOORBELL_TOKEN=test rank allreduce`},
		{name: "128 ranks", flags: "-hosts 1", want: "128 ranks are right over shm", script: "ulimit -n 1024; doorbell-run -n 128 rank allreduce"},
		{name: "32 hosts", flags: "-hosts 32 -n 1", want: "32 ranks are right over tcp", script: "rank alltoall"},
		{name: "half are killed", flags: "-hosts 1", want: "code 137", script: `
			doorbell-run --keep-going -n 8 rank survive >$TMPDIR/out 2>&1 || echo code $?
			cat $TMPDIR/out; grep -q '^4 ranks survive' $TMPDIR/out; grep -q 'was ended by SIGKILL' $TMPDIR/out; if grep exited $TMPDIR/out; then false; fi`},
	} {
		c.run(t, path)
	}
}

package main

import (
	"bytes"
	"context"
	"fmt"
	"log"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"syscall"
)

// field is the programs that take part.
type field struct {
	hwprobe, bare      string
	mpirun, openMPI    string // the launcher, and our program built for it
	mpiexec, mpich     string
	perftest, versions string
	openCC             []string
}

// output runs a command and returns what it printed.
func output(ctx context.Context, env []string, argv ...string) ([]byte, error) {
	cmd := exec.CommandContext(ctx, argv[0], argv[1:]...)
	cmd.Env = append(os.Environ(), env...)
	cmd.Cancel = func() error { return cmd.Process.Signal(syscall.SIGTERM) } // a launcher then ends its ranks
	var stderr bytes.Buffer
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		return nil, fmt.Errorf("%s: %w\n%s%s", strings.Join(argv, " "), err, out, &stderr)
	}
	return out, nil
}

// install fetches the peers unless they are there, and builds both sides' programs.
func install(ctx context.Context, from string) (*field, error) {
	bin, err := filepath.Abs("bin")
	if err != nil {
		return nil, err
	}
	if _, err := os.Stat("bench/peers/mpi.c"); err != nil {
		return nil, fmt.Errorf("run it at the top of the checkout: %w", err)
	}
	if _, err := exec.LookPath("micromamba"); from == "" && err == nil {
		from = "conda-forge"
	}
	f := &field{hwprobe: bin + "/hwprobe", bare: bin + "/barexdp", openMPI: bin + "/mpi-openmpi", mpich: bin + "/mpi-mpich"}
	var mpichCC []string
	switch strings.ToLower(from) {
	case "conda-forge":
		f.openCC, mpichCC, err = f.fromConda(ctx)
	case "debian", "":
		f.openCC, mpichCC, err = f.fromDebian(ctx)
	default:
		err = fmt.Errorf("-from is %q; it takes conda-forge or debian", from)
	}
	if err != nil {
		return nil, err
	}
	source := []string{"-O2", "-Wall", "-Wextra", "-pthread", "bench/peers/mpi.c", "-o"}
	for _, argv := range [][]string{
		{"go", "build", "-o", bin + "/", "./cmd/hwprobe", "./cmd/doorbell-run", "./bench/barexdp"},
		slices.Concat(f.openCC, source, []string{f.openMPI}),
		slices.Concat(mpichCC, source, []string{f.mpich}),
	} {
		if _, err := output(ctx, []string{"OMPI_CC=cc", "MPICH_CC=cc"}, argv...); err != nil {
			return nil, err
		}
	}
	return f, f.readVersions(ctx)
}

// fromConda uses two environments, since both MPIs install the same file names.
func (f *field) fromConda(ctx context.Context) (openCC, mpichCC []string, err error) {
	cache, err := os.UserCacheDir()
	if err != nil {
		return nil, nil, err
	}
	open, mpich := filepath.Join(cache, "doorbell/openmpi"), filepath.Join(cache, "doorbell/mpich")
	for _, env := range [][]string{{open, "openmpi", "ucx"}, {mpich, "mpich"}} {
		if _, err := os.Stat(env[0] + "/bin/mpicc"); err == nil {
			continue
		}
		log.Printf("installing %s into %s", strings.Join(env[1:], " and "), env[0])
		if _, err := output(ctx, nil, append([]string{"micromamba", "create", "-y", "-c", "conda-forge", "-p"}, env...)...); err != nil {
			return nil, nil, err
		}
	}
	f.mpirun, f.mpiexec, f.perftest = open+"/bin/mpirun", mpich+"/bin/mpiexec", open+"/bin/ucx_perftest"
	return []string{open + "/bin/mpicc", "-Wl,-rpath," + open + "/lib"}, []string{mpich + "/bin/mpicc", "-Wl,-rpath," + mpich + "/lib"}, nil
}

func (f *field) fromDebian(ctx context.Context) (openCC, mpichCC []string, err error) {
	f.mpirun, f.mpiexec, f.perftest = "/usr/bin/mpirun.openmpi", "/usr/bin/mpiexec.mpich", "/usr/bin/ucx_perftest"
	_, err = output(ctx, nil, "make", "-s", "setup-peers")
	return []string{"mpicc.openmpi"}, []string{"mpicc.mpich"}, err
}

func (f *field) readVersions(ctx context.Context) error {
	var found []string
	for _, peer := range [][]string{
		{"Open MPI", f.mpirun, "--version"},
		{"MPICH", f.mpiexec, "--version"},
		{"UCX", filepath.Join(filepath.Dir(f.perftest), "ucx_info"), "-v"},
	} {
		out, err := output(ctx, nil, peer[1:]...)
		if err != nil {
			return err
		}
		found = append(found, peer[0]+" "+string(regexp.MustCompile(`\d+(\.\d+)+`).Find(out)))
	}
	f.versions = strings.Join(found, ", ")
	return nil
}

package main

import (
	"context"
	"fmt"
	"io"
	"path/filepath"
	"strconv"
)

// compareMemory prints what a rank of so many holds for each peer that it has exchanged messages with.
func (f *field) compareMemory(ctx context.Context, out io.Writer, ranks int) error {
	bin, n := filepath.Dir(f.hwprobe), strconv.Itoa(ranks)
	for _, argv := range [][]string{
		{"go", "build", "-o", bin + "/", "./cmd/doorbell-run", "./bench/perpeer"},
		append(f.openCC, "-O2", "-Wall", "-Wextra", "bench/peers/perpeer.c", "-o", bin+"/perpeer-openmpi"),
	} {
		if _, err := output(ctx, []string{"OMPI_CC=cc"}, argv...); err != nil {
			return err
		}
	}
	for _, wire := range [][2]string{{"shm", "^tcp,openib,uct,ofi"}, {"tcp", "tcp,self"}} {
		for i, argv := range [][]string{
			{bin + "/doorbell-run", "-n", n, bin + "/perpeer"},
			{f.mpirun, "--allow-run-as-root", "--oversubscribe", "-n", n, "--mca", "pml", "ob1", "--mca", "btl", wire[1], "--mca", "btl_tcp_if_include", "lo", bin + "/perpeer-openmpi"},
		} {
			results, err := readResults(ctx, 2*ranks, []string{"DOORBELL_BACKEND=" + wire[0], "DOORBELL_DEVICE=" + map[string]string{"tcp": "lo"}[wire[0]]}, argv...)
			if err != nil {
				return err
			}
			mean := make(map[string]float64)
			for _, r := range results {
				mean[r.Unit] += r.Value / float64(ranks)
			}
			// The first step has met two peers.
			fmt.Fprintf(out, "%s, %s: %.1f KiB for each peer, %.0f KiB for a rank in all\n",
				[]string{"doorbell", "Open MPI"}[i], wire[0], (mean["after"]-mean["before"])/float64(ranks-3), mean["after"])
		}
	}
	return nil
}

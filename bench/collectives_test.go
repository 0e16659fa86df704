package main

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/doorbell/doorbell/coll"
	"github.com/doorbell/doorbell/internal/kernel"
	. "github.com/doorbell/doorbell/internal/testjob"
)

func TestCollectivesAgreeWithOpenMPI(t *testing.T) {
	needPeers(t)
	folder := t.TempDir()
	Must(output(t.Context(), nil, "mpicc.openmpi", "-O1", "-Wall", "-Werror", "peers/collectives.c", "-o", folder+"/collectives"))
	for _, c := range [][3]int{{2, 3, 1}, {3, 2100, 2}, {5, 2100, 0}, {8, 1, 3}, {17, 2, 16}} {
		ranks, n, root := c[0], c[1], c[2]
		Must(output(t.Context(), nil, "mpirun.openmpi", "--allow-run-as-root", "--oversubscribe", "--mca", "pml", "ob1", "--mca", "btl", "vader,self",
			"-n", strconv.Itoa(ranks), folder+"/collectives", folder, strconv.Itoa(n), strconv.Itoa(root)))
		Run(t, ranks, func(r *Rank) {
			ours, theirs := collectives(r, n, root), strings.Split(string(Must(os.ReadFile(fmt.Sprint(folder, "/", r.Rank())))), "\n")
			Expect(len(theirs) == len(ours)+1, "MPI wrote %d lines, not %d", len(theirs)-1, len(ours))
			for i, line := range ours {
				Expect(line == theirs[i], "with %d ranks, line %d is %.100q, and MPI's %.100q", ranks, i, line, theirs[i])
			}
		})
	}
}

// collectives is peers/collectives.c.
func collectives(r *Rank, n, root int) (lines []string) {
	rank, all := r.Rank(), n*r.Size()
	src, reals, atRoot := make([]int64, all), make([]float64, all), 0
	for i := range src {
		src[i] = int64((rank*7+i*(rank+3))%11 - 4)
		reals[i] = float64(src[i]) / 4
	}
	if rank == root {
		atRoot = all
	}
	dst, g := slices.Clone(src), r.World()
	run := func(name string, call coll.Call, result []int64) {
		OK(g.Do(r.Ctx, call))
		line := []byte(name)
		for _, v := range result {
			line = strconv.AppendInt(append(line, ' '), v, 10)
		}
		lines = append(lines, string(line))
	}
	run("broadcast", coll.Broadcast(dst, root), dst)
	run("scatter", coll.Scatter(dst[:n], src, root), dst[:n])
	run("gather", coll.Gather(dst, src[:n], root), dst[:atRoot])
	run("allgather", coll.Allgather(dst, src[:n]), dst)
	run("alltoall", coll.Alltoall(dst, src), dst)
	for _, op := range []coll.Op{coll.Sum, coll.Product, coll.Min, coll.Max, coll.And, coll.Or, coll.Xor, coll.LogicalAnd, coll.LogicalOr, coll.LogicalXor} {
		run("reduce", coll.Reduce(dst, src, op, root), dst[:atRoot])
		run("allreduce", coll.Allreduce(dst, src, op), dst)
		run("reduce-scatter", coll.ReduceScatter(dst[:n], src, op), dst[:n])
	}
	run("doubles", coll.Allreduce(reals, reals, coll.Sum), kernel.Elements[int64](kernel.Bytes(reals)))
	g = Must(g.Split(r.Ctx, rank%2, -rank/3))
	run("split", coll.Allgather(dst[:g.Size()], []int64{int64(rank)}), dst[:g.Size()])
	return lines
}

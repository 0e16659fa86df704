// Rank is the program that tests start under launchers and at scale. Its argument names what it does,
// and rank 0, or the first survivor, says that all was right.
package main

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"slices"
	"syscall"
	"time"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/coll"
)

var jobs = map[string]func(context.Context, *doorbell.Job) error{"allreduce": allreduce, "alltoall": alltoall, "survive": survive}

func main() {
	for _, name := range os.Args[1:] {
		if err := run(jobs[name]); err != nil {
			log.Fatal(err)
		}
	}
}

func run(body func(context.Context, *doorbell.Job) error) error {
	ctx, cancel := context.WithTimeout(context.Background(), 90*time.Second)
	defer cancel()
	job, err := doorbell.Join(ctx)
	if err != nil {
		return err
	}
	return errors.Join(body(ctx, job), job.Close())
}

func allreduce(ctx context.Context, job *doorbell.Job) error {
	sum, n := []int{job.Rank()}, job.Size()
	if err := errors.Join(job.Barrier(ctx), job.World().Do(ctx, coll.Allreduce(sum, sum, coll.Sum))); err != nil {
		return err
	}
	if sum[0] != n*(n-1)/2 {
		return fmt.Errorf("the sum is %d", sum[0])
	}
	return report(job)
}

func report(job *doorbell.Job) error {
	route, err := job.Route(job.Size() - 1)
	if job.Rank() == 0 {
		fmt.Println(job.Size(), "ranks are right over", route.Backend)
	}
	return err
}

// alltoall has blocks that are large enough for each pair to connect.
func alltoall(ctx context.Context, job *doorbell.Job) error {
	const block = 2048
	n, me := job.Size(), job.Rank()
	src, dst, want := make([]int, n*block), make([]int, n*block), make([]int, n*block)
	for i := range src {
		src[i], want[i] = (me*n+i/block)*block+i%block, (i/block*n+me)*block+i%block
	}
	if err := errors.Join(job.World().Do(ctx, coll.Alltoall(dst, src)), job.Barrier(ctx)); err != nil {
		return err
	}
	if !slices.Equal(dst, want) {
		return errors.New("the blocks are wrong")
	}
	return report(job)
}

// survive has the ranks below half kill themselves at moments of their own, while all keep forming groups.
func survive(ctx context.Context, job *doorbell.Job) error {
	half := job.Size() / 2
	_ = job.Barrier(ctx) // nobody dies until all have joined, and a death may then break this
	if job.Rank() < half {
		time.AfterFunc(time.Duration(os.Getpid()%7*(job.Rank()+1))*time.Millisecond, func() { _ = syscall.Kill(os.Getpid(), syscall.SIGKILL) })
	}
	for {
		group, err := job.Survivors(ctx)
		if err != nil {
			return err
		}
		lowest := []int{job.Rank()}
		err = group.Do(ctx, coll.Allreduce(lowest, lowest, coll.Min))
		if err == nil && lowest[0] == half {
			if job.Rank() == half {
				fmt.Println(group.Size(), "ranks survive")
			}
			return nil
		} else if err != nil && !errors.Is(err, doorbell.ErrBroken) {
			return err
		}
		time.Sleep(time.Millisecond)
	}
}

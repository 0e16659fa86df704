package doorbell_test

import (
	"context"
	"testing"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/coll"
	"github.com/doorbell/doorbell/events"
	. "github.com/doorbell/doorbell/internal/testjob"
)

func TestSurvivorsGoOn(t *testing.T) {
	Processes(t, 4, func(r *Rank) {
		w := Must(r.NewWorker())
		if r.SyncBeforeFault(); r.Rank() == 0 {
			r.Procs[2].Kill()
		} else if r.Rank() == 2 {
			<-r.Ctx.Done()
		}
		Says(r.Barrier(r.Ctx), doorbell.ErrBroken, "rank 2")

		group, sum := Must(r.Survivors(r.Ctx)), []int{1 << r.Rank()}
		OK(group.Do(r.Ctx, coll.Allreduce(sum, sum, coll.Sum)))
		Expect(sum[0] == 0b1011 && group.JobRank(group.Rank()) == r.Rank(), "the group holds %b, and this is its rank %d", sum[0], group.Rank())

		var workers *coll.WorkerGroup
		request := new(events.Request)
		OK(w.Survivors(&workers, request))
		Is(w.Survivors(&workers, new(events.Request)), doorbell.ErrInvalid)
		OK(w.Wait(r.Ctx, request))
		OK(workers.Barrier(request))
		OK(w.Wait(r.Ctx, request))
		Expect(workers.Size() == 3 && workers.JobRank(2) == 3, "the Workers' group has %d", workers.Size())
		OK(group.Barrier(r.Ctx))
	})
}

func TestSurvivorsAfterACancelledCall(t *testing.T) {
	for early := range 3 {
		Run(t, 3, func(r *Rank) {
			if r.Rank() == early {
				Is(Err(r.Survivors(r.Soon())), context.DeadlineExceeded)
			}
			r.Sync()
			for range 3 {
				group := Must(r.Survivors(r.Ctx))
				OK(group.Barrier(r.Ctx))
				Expect(group.Size() == 3, "the group has %d", group.Size())
			}
			r.Sync()
		})
	}
}

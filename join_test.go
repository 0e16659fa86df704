package doorbell_test

import (
	"context"
	"errors"
	"io"
	"log/slog"
	"net"
	"os"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/doorbell/doorbell"
	. "github.com/doorbell/doorbell/internal/testjob"
	"github.com/doorbell/doorbell/internal/testproc"
)

var quiet = doorbell.WithLogger(slog.New(slog.DiscardHandler))

func setenv(t *testing.T, settings string) {
	for setting := range strings.SplitSeq(settings, ";") {
		name, value, _ := strings.Cut(setting, "=")
		t.Setenv(name, value)
	}
}

func TestAloneIsAJobOfOne(t *testing.T) {
	testproc.CheckLeaks(t)
	setenv(t, "DOORBELL_BACKEND= SHM\r\n;DOORBELL_DEVICE=Shm;DOORBELL_PEER_TIMEOUT=5 M;SLURM_STEP_NUM_TASKS=1")
	job := Must(doorbell.Join(t.Context()))
	defer job.Close()
	route := Must(job.Route(0))
	if job.Rank() != 0 || job.Size() != 1 || route.Backend != "shm" || route.Reason != "it was asked for" {
		t.Errorf("rank %d of %d, by %+v", job.Rank(), job.Size(), route)
	}
	if _, err := job.Route(1); !errors.Is(err, doorbell.ErrRange) {
		t.Errorf("the route to no rank gave %v", err)
	}
}

func TestPlaceInTheJob(t *testing.T) {
	Run(t, 3, func(r *Rank) {
		Expect(r.Size() == 3 && r.LocalSize() == 3 && r.LocalRank() == r.Rank() && r.Host() == Must(os.Hostname()),
			"local rank %d of %d on %s", r.LocalRank(), r.LocalSize(), r.Host())
	})
}

func TestBadSettingsNameTheirCause(t *testing.T) {
	const job = "RANK=0;WORLD_SIZE=2;MASTER_ADDR=127.0.0.1;DOORBELL_TOKEN=x;"
	for settings, want := range map[string]string{
		"RANK=0":                                       "WORLD_SIZE",
		"WORLD_SIZE=2":                                 "RANK",
		job + "RANK=2":                                 `RANK is "2"; it takes a number from 0 to 1`,
		job + "WORLD_SIZE=99999999":                    "WORLD_SIZE",
		job + "MASTER_ADDR=":                           "MASTER_ADDR",
		job + "MASTER_PORT=http":                       "MASTER_PORT",
		job + "DOORBELL_TOKEN= ":                       "DOORBELL_TOKEN",
		"DOORBELL_BACKEND=carrier-pigeon":              "shm",
		"DOORBELL_DEVICE=nonesuch":                     "nonesuch",
		"DOORBELL_PEER_TIMEOUT=30":                     "such as 30s",
		"DOORBELL_CONTROL_PORTS=9-1":                   "such as 40000-40100",
		"DOORBELL_CONTROL_INTERFACE=nonesuch":          `"lo"`,
		"DOORBELL_SL=99":                               "DOORBELL_SL",
		"PMI_SIZE=4;PMI_RANK=1":                        "PMI_SIZE",
		"OMPI_COMM_WORLD_SIZE=2":                       "OMPI_COMM_WORLD_RANK",
		"SLURM_STEP_NUM_TASKS=2;SLURM_PROCID=1":        "srun --mpi=pmi2",
		"RANK=7;WORLD_SIZE=2;DOORBELL_DEVICE=nonesuch": `RANK is "7"`, // before any device is opened
		"PMI_FD=999":                                   "a wrapper may have closed it",
		"PMIX_RANK=0":                                  "PMIX_RANK is set, but that launcher is not supported", // case L1
		job + "MASTER_ADDR=127.0.0.1:1;MASTER_PORT=2":  "MASTER_PORT",
	} {
		t.Run(want, func(t *testing.T) {
			testproc.CheckLeaks(t)
			setenv(t, settings)
			if _, err := doorbell.Join(t.Context()); err == nil || !strings.Contains(err.Error(), want) {
				t.Errorf("with %q, Join returned %v", settings, err)
			}
		})
	}
}

type joined struct {
	*doorbell.Job
	err error
}

func join(ctx context.Context, rank, size int, master, token string) <-chan joined {
	done := make(chan joined, 1)
	go func() {
		job, err := doorbell.Join(ctx, doorbell.WithRank(rank, size, master), doorbell.WithToken(token), quiet)
		done <- joined{job, err}
	}()
	return done
}

func TestStrangersAreTurnedAwayAndTheJobGoesOn(t *testing.T) {
	testproc.CheckLeaks(t)
	ctx, master := t.Context(), Master(t)
	early := join(ctx, 1, 3, master, "secret\n") // before rank 0, and with a line end
	time.Sleep(20 * time.Millisecond)
	first := join(ctx, 0, 3, master, "secret")

	if err := (<-join(ctx, 2, 3, master, "guess")).err; !errors.Is(err, doorbell.ErrToken) {
		t.Errorf("a wrong token gave %v", err)
	}
	if err := (<-join(ctx, 2, 4, master, "secret")).err; err == nil || !strings.Contains(err.Error(), "has 3") {
		t.Errorf("a wrong size gave %v", err)
	}
	silent, chatty := Must(net.Dial("tcp", master)), Must(net.Dial("tcp", master))
	defer silent.Close()
	defer chatty.Close()
	Must(io.WriteString(chatty, strings.Repeat("GET / HTTP/1.1\r\n", 20)))

	twin := join(ctx, 1, 3, master, "secret")
	var loser joined
	select {
	case loser = <-twin:
	case loser = <-early:
		early = twin
	}
	if loser.err == nil || !strings.Contains(loser.err.Error(), "another process has joined as rank 1") {
		t.Errorf("a second rank 1 gave %v", loser.err)
	}
	for _, rank := range []<-chan joined{join(ctx, 2, 3, master, "secret"), first, early} {
		j := <-rank
		if j.err != nil {
			t.Fatal(j.err)
		}
		defer j.Close()
	}
}

func TestJoinThatTimesOutSaysWhoIsMissing(t *testing.T) {
	testproc.CheckLeaks(t)
	ctx, cancel := context.WithCancel(t.Context())
	master := Master(t)
	first, second := join(ctx, 0, 3, master, "secret"), join(t.Context(), 1, 3, master, "secret")
	<-join(ctx, 2, 3, master, "guess")
	time.AfterFunc(time.Second, cancel)
	for _, err := range []error{(<-first).err, (<-second).err} {
		if err == nil || !strings.Contains(err.Error(), "among them [2]") || !strings.Contains(err.Error(), "wrong token") {
			t.Errorf("Join returned %v", err)
		}
	}
}

func TestControlInterfaceAndPorts(t *testing.T) {
	_, text, _ := strings.Cut(Master(t), ":")
	port := Must(strconv.Atoi(text))
	Run(t, 2, func(r *Rank) {
		if r.Sync(); r.Rank() == 0 {
			OK(Must(net.Dial("tcp", "127.0.0.1:"+text)).Close())
		}
		r.Sync()
	}, doorbell.WithControlInterface("LO"), doorbell.WithControlPorts(port, port))
}

// A rank that closes early keeps its window for those that still use it.
func TestCloseLingersForTheOthers(t *testing.T) {
	Run(t, 3, func(r *Rank) {
		win := Must(r.NewWindow(r.Ctx, 8))
		if r.Rank() == 2 {
			time.Sleep(100 * time.Millisecond)
			OK(errors.Join(win.Put(r.Ctx, 0, 0, []byte{1}), win.Put(r.Ctx, 1, 0, []byte{1})))
		}
	})
}

func TestRanksDoNotNeedRank0ToStay(t *testing.T) {
	Run(t, 3, func(r *Rank) {
		var key []byte
		if r.Rank() == 1 {
			key = Must(Must(r.Alloc(8, doorbell.ReadWrite)).Key())
		}
		key = Must(r.Allgather(r.Ctx, key))[1]
		if r.Rank() == 2 {
			time.Sleep(100 * time.Millisecond)
			OK(Must(r.Import(r.Ctx, key)).Put(r.Ctx, 0, []byte{1}))
		}
	})
}

func TestAnUnusedPeerHasNoConnection(t *testing.T) {
	held := func() int { return len(Must(os.ReadDir("/proc/self/fd"))) + runtime.NumGoroutine() }
	each := func(ranks int) (n int) {
		var joined, counted sync.WaitGroup
		joined.Add(ranks)
		counted.Add(1)
		before := held()
		Run(t, ranks, func(r *Rank) {
			if joined.Done(); r.Rank() == 0 {
				joined.Wait()
				n = (held() - before) / ranks
				counted.Done()
			}
			counted.Wait()
			Expect(len(r.Counters()[0].Peers) == 0, "it has links: %+v", r.Counters())
		})
		return n
	}
	if few, many := each(4), each(40); many > few+3 {
		t.Errorf("a rank holds %d descriptors and goroutines among 4, and %d among 40", few, many)
	}
}

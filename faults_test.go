package doorbell_test

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"math/rand/v2"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"sync/atomic"
	"testing"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/dma"
	"github.com/doorbell/doorbell/events"
	. "github.com/doorbell/doorbell/internal/testjob"
	"github.com/doorbell/doorbell/internal/testproc"
	"github.com/doorbell/doorbell/queue"
)

// exchange has each rank move n bytes from its heap to the next, in every way.
func exchange(r *Rank, n int) {
	next, previous := (r.Rank()+1)%r.Size(), (r.Rank()+r.Size()-1)%r.Size()
	for _, kind := range Kinds {
		mine, all := r.Expose(kind, n)
		got := make([]byte, n)
		OK(all[next].Put(r.Ctx, 0, Pattern(n, r.Rank())))
		OK(all[next].Get(r.Ctx, 0, got))
		r.Sync()
		Expect(bytes.Equal(got, Pattern(n, r.Rank())) && bytes.Equal(mine, Pattern(n, previous)), "%d bytes are wrong in %s memory", n, kind)
	}
	q := Must(r.NewQueue("exchange", queue.Config{SlotSize: n}))
	OK(Must(r.OpenQueue(r.Ctx, next, "exchange")).Send(r.Ctx, Pattern(n, r.Rank())))
	Expect(bytes.Equal(Must(q.Recv(r.Ctx, nil)).Data, Pattern(n, previous)), "a message of %d bytes is wrong", n)
	OK(q.Close())
	r.Sync()
}

func TestSizesAroundAnMTU(t *testing.T) {
	Run(t, 2, func(r *Rank) {
		for _, n := range []int{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 1021, 1022, 1023, 1024, 1025, 1026, 1027, 4097, 1 << 20} {
			exchange(r, n)
		}
	})
}

// The rigs run it with loss, where the acknowledgement of a put must not end the get behind it.
func TestGetsBehindPuts(t *testing.T) {
	Run(t, 2, func(r *Rank) {
		const size, count = 600, 400
		mine, all := r.Expose("window", size*(count+1))
		copy(mine, Pattern(len(mine), 1))
		r.Sync()
		for offset := size; offset < len(mine) && r.Rank() == 0; offset += size {
			got, put := make([]byte, size), all[1].StartPut(0, mine[:size])
			OK(errors.Join(all[1].Get(r.Ctx, offset, got), put.Await(r.Ctx)))
			Expect(bytes.Equal(got, mine[offset:][:size]), "the get at %d ended without its data", offset)
		}
		r.Sync()
	})
}

func putUntilError(r *Rank, remote *dma.Remote) (err error) {
	for err == nil {
		err = remote.Put(r.Ctx, 0, []byte{1})
	}
	return err
}

func unshare(flags uintptr) func(*exec.Cmd) {
	return func(cmd *exec.Cmd) { cmd.SysProcAttr.Cloneflags |= flags }
}

func TestFullDevShm(t *testing.T) {
	Root(t)
	if testproc.Role() != "" {
		OK(unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""))
		OK(unix.Mount("tmpfs", "/dev/shm", "tmpfs", 0, "size=1m"))
		Is(os.WriteFile("/dev/shm/filler", make([]byte, 2<<20), 0o600), unix.ENOSPC)
	}
	Processes(t, 3, func(r *Rank) { exchange(r, 16<<20) }, unshare(unix.CLONE_NEWNS))
}

// deny makes system calls fail in this whole process, as a container's profile does.
func deny(calls ...uint32) {
	filter := []unix.SockFilter{{Code: unix.BPF_LD | unix.BPF_W | unix.BPF_ABS}}
	for _, call := range calls {
		filter = append(filter, unix.SockFilter{Code: unix.BPF_JMP | unix.BPF_JEQ | unix.BPF_K, K: call, Jf: 1},
			unix.SockFilter{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)})
	}
	filter = append(filter, unix.SockFilter{Code: unix.BPF_RET, K: unix.SECCOMP_RET_ALLOW})
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	OK(unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0))
	program := &unix.SockFprog{Len: uint16(len(filter)), Filter: &filter[0]}
	_, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, unix.SECCOMP_FILTER_FLAG_TSYNC, uintptr(unsafe.Pointer(program)))
	Expect(errno == 0, "seccomp: %v", errno)
	_, _, errno = unix.Syscall(uintptr(calls[0]), 0, 0, 0)
	Is(errno, unix.EPERM)
}

func TestWithoutPtraceOrMembarrier(t *testing.T) {
	if testproc.Role() != "" {
		deny(unix.SYS_PROCESS_VM_READV, unix.SYS_PROCESS_VM_WRITEV, unix.SYS_PTRACE, unix.SYS_PIDFD_GETFD, unix.SYS_MEMBARRIER)
	}
	Processes(t, 3, func(r *Rank) {
		for _, n := range []int{8, 64 << 10, 4 << 20} {
			exchange(r, n)
		}
	})
}

// churn runs traffic until it fails. It calls working once all kinds have got through.
func churn(ctx context.Context, rank int, master string, working func()) (err error) {
	job, err := doorbell.Join(ctx, doorbell.WithRank(rank, 2, master), doorbell.WithToken("test"))
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, job.Close()) }()
	data := Pattern(100_000, 1)
	q, err := job.NewQueue("q", queue.Config{SlotSize: len(data)})
	for ; err == nil; working() {
		win, err := job.NewWindow(ctx, len(data))
		if err != nil {
			return err
		}
		s, err := job.OpenQueue(ctx, 1-rank, "q")
		if err != nil {
			return err
		}
		if err := errors.Join(win.Put(ctx, 1-rank, 0, data), s.Send(ctx, data), s.Close()); err != nil {
			return err
		}
		m, err := q.Recv(ctx, nil)
		if err == nil && (!bytes.Equal(m.Data, data) || !bytes.Equal(win.Bytes(), data)) {
			panic("wrong bytes")
		}
		if err = errors.Join(err, win.Close(ctx)); err != nil {
			return err
		}
	}
	return err
}

func TestKilledAtRandomMoments(t *testing.T) {
	if master := testproc.Role(); master != "" {
		t.Fatal(churn(t.Context(), 1, master, func() {}))
	}
	testproc.CheckLeaks(t)
	master, rng, scratch := Master(t), rand.New(rand.NewPCG(3, 3)), t.TempDir()
	t.Setenv("TMPDIR", scratch)
	for round := range 100 {
		ctx, cancel := context.WithTimeout(t.Context(), testproc.Deadline)
		child, working, ended := testproc.Start(t, master), make(chan struct{}, 1), make(chan error)
		go func() {
			ended <- churn(ctx, 0, master, func() {
				select {
				case working <- struct{}{}:
				default:
				}
			})
		}()
		// Every other round must work after the one before it was killed while starting.
		if round%2 == 1 {
			select {
			case <-working:
			case err := <-ended:
				t.Fatalf("round %d: %v", round, err)
			}
		}
		time.Sleep(time.Duration(rng.IntN(20_000)) * time.Microsecond)
		if child.Kill(); round%2 == 0 {
			cancel() // the child may never have called
		}
		if err := <-ended; round%2 == 1 && !errors.Is(err, doorbell.ErrPeerLost) {
			t.Fatalf("round %d ended with %v", round, err)
		}
		cancel()
	}
	for _, dir := range []string{"/dev/shm", scratch} {
		for _, entry := range Must(os.ReadDir(dir)) {
			if dir == scratch || strings.Contains(entry.Name(), "doorbell") {
				t.Errorf("%s is left in %s", entry.Name(), dir)
			}
		}
	}
}

func TestBothPeersArePid1(t *testing.T) {
	Root(t)
	Processes(t, 3, func(r *Rank) {
		Expect(r.Rank() == 0 || os.Getpid() == 1, "the pid is %d", os.Getpid())
		exchange(r, 1000)
		_, all := r.Expose("window", 8)
		OK(all[2].Put(r.Ctx, 0, []byte{1}))
		switch r.SyncBeforeFault(); r.Rank() {
		case 0:
			r.Procs[2].Kill()
		case 1:
			Is(putUntilError(r, all[2]), doorbell.ErrPeerLost)
		default:
			<-r.Ctx.Done()
		}
	}, unshare(unix.CLONE_NEWPID))
}

// prompt is the second within which a death fails what is pending, and some slack for a loaded machine.
const prompt = 5 * time.Second

func TestKilledWithOperationsPending(t *testing.T) {
	const size = 16 << 20
	Processes(t, 3, func(r *Rank) {
		_, windows := r.Expose("window", 8)
		_, heaps := r.Expose("registered", size)
		q := Must(r.NewQueue("q", queue.Config{SlotSize: size, Slots: 1 << 16}))
		small, large := Must(r.OpenQueue(r.Ctx, 1, "q")), Must(r.OpenQueue(r.Ctx, 1, "q"))
		OK(windows[1].Put(r.Ctx, 0, []byte{1}))
		switch r.SyncBeforeFault(); r.Rank() {
		case 1:
			<-r.Ctx.Done()
		case 2:
			Is(r.Barrier(r.Ctx), doorbell.ErrPeerLost)
			Expect(string(Must(q.Recv(r.Ctx, nil)).Data) == "still here", "the survivors' message is wrong")
			return
		}
		r.Procs[1].Stop()
		for small.TrySend([]byte{1}) == nil {
		}
		pending := []*events.SharedRequest{
			large.StartSend(make([]byte, size)), small.StartSend(nil), r.StartBarrier(),
			heaps[1].StartPut(0, make([]byte, size)), heaps[1].StartGet(0, make([]byte, size)), heaps[1].StartFetchAdd(0, 1, nil), heaps[1].StartFlush(),
		}
		r.Procs[1].Kill()
		ctx, cancel := context.WithTimeout(r.Ctx, prompt)
		defer cancel()
		for i, request := range pending {
			// A NIC serves a stopped process, so only the large send and the barrier are sure to be pending.
			if err := request.Wait(ctx); err != nil || i == 0 || i == 2 || Must(r.Route(1)).Backend == "shm" {
				Is(err, doorbell.ErrPeerLost)
				Expect(strings.Contains(err.Error(), "rank 1"), "%q does not name the rank", err)
			}
		}
		<-Must(r.PeerContext(1)).Done()
		Is(putUntilError(r, windows[1]), doorbell.ErrPeerLost)
		Is(Err(r.OpenQueue(r.Ctx, 1, "q")), doorbell.ErrPeerLost)
		OK(heaps[2].Put(r.Ctx, 0, []byte{1}))
		OK(Must(r.OpenQueue(r.Ctx, 2, "q")).Send(r.Ctx, []byte("still here")))
	})
}

func TestWaitsFailWhenNobodyIsLeft(t *testing.T) {
	Processes(t, 2, func(r *Rank) {
		q, event := Must(r.NewQueue("q", queue.Config{})), Must(r.NewEvent(1))
		w := Must(r.NewWorker())
		OK(Must(r.OpenQueue(r.Ctx, 0, "q")).Send(r.Ctx, nil))
		if r.SyncBeforeFault(); r.Rank() == 1 {
			<-r.Ctx.Done()
		}
		waiting := event.StartWait()
		r.Procs[1].Kill()
		Is(waiting.Wait(r.Ctx), doorbell.ErrPeerLost)
		Must(q.Recv(r.Ctx, nil))
		Must(q.Recv(r.Ctx, nil))
		Is(Err(q.Recv(r.Ctx, nil)), doorbell.ErrPeerLost)
		Is(Must(w.NewEvent(1)).Wait(r.Ctx), doorbell.ErrPeerLost)
	})
}

func TestStoppedPeerAndDeadlines(t *testing.T) {
	const size = 8 << 20
	Processes(t, 2, func(r *Rank) {
		mine, heaps := r.Expose("registered", size)
		copy(mine, Pattern(size, 1))
		_, unused := r.Expose("window", 8)
		q, s := Must(r.NewQueue("q", queue.Config{SlotSize: size})), Must(r.OpenQueue(r.Ctx, 1-r.Rank(), "q"))
		if r.SyncBeforeFault(); r.Rank() == 1 {
			Expect(string(Must(q.Recv(r.Ctx, nil)).Data) == "after", "a cancelled message was delivered")
			OK(s.Send(r.Ctx, []byte("answer")))
			r.Sync()
			return
		}
		r.Procs[1].Stop()
		ctx, cancel := context.WithTimeout(r.Ctx, time.Second)
		defer cancel()
		w := Must(r.NewWorker())
		bufs, source, errs := make([]byte, 3*size+8), Pattern(size, 1), make(chan error)
		calls := []func() error{
			func() error { return s.Send(ctx, source) },
			func() error { return Err(q.Recv(ctx, bufs[2*size:3*size])) },
			func() error { return heaps[1].Get(ctx, 0, bufs[:size]) },
			func() error { return heaps[1].Put(ctx, 0, source) },
			func() error { return unused[1].Get(ctx, 0, bufs[3*size:]) }, // it has yet to be imported
			func() error { // and this Worker to connect
				var request events.Request
				return errors.Join(heaps[1].On(w).Get(0, bufs[size:2*size], &request), w.Wait(ctx, &request))
			},
		}
		start := time.Now()
		for _, call := range calls {
			go func() { errs <- call() }()
		}
		for range calls {
			if err := <-errs; err != nil || Must(r.Route(1)).Backend == "shm" { // a NIC serves a stopped process
				Is(err, context.DeadlineExceeded)
			}
		}
		Expect(time.Since(start) < time.Second+prompt, "the calls took %v", time.Since(start))

		clear(source)
		copy(bufs, Pattern(len(bufs), 2))
		r.Procs[1].Continue()
		OK(s.Send(r.Ctx, []byte("after")))
		Expect(string(Must(q.Recv(r.Ctx, nil)).Data) == "answer", "the answer is wrong")
		OK(heaps[1].Get(r.Ctx, 0, source))
		for range 1000 {
			w.Advance()
		}
		Expect(bytes.Equal(source, Pattern(size, 1)), "a cancelled put read its buffer after returning")
		Expect(bytes.Equal(bufs, Pattern(len(bufs), 2)), "a cancelled call wrote to its buffer after returning")
		r.Sync()
	})
}

func TestSilentPeerIsGivenUp(t *testing.T) {
	t.Setenv("DOORBELL_PEER_TIMEOUT", "2s")
	Processes(t, 3, func(r *Rank) {
		win := Must(r.NewWindow(r.Ctx, 8))
		OK(win.Put(r.Ctx, 2, 0, []byte{1}))
		time.Sleep(3 * time.Second) // no polling is needed to stay alive
		switch r.SyncBeforeFault(); r.Rank() {
		case 0:
			r.Procs[2].Stop()
			defer r.Procs[2].Kill()
		case 2:
			<-r.Ctx.Done()
		}
		peer := Must(r.PeerContext(2))
		<-peer.Done()
		Expect(strings.Contains(context.Cause(peer).Error(), "silent for 2s"), "the cause is %q", context.Cause(peer))
		Is(r.Barrier(r.Ctx), doorbell.ErrPeerLost)
		Is(putUntilError(r, win.At(2)), doorbell.ErrPeerLost)
		time.Sleep(500 * time.Millisecond) // for rank 0's news to arrive before the kill's
	})
}

func TestOldKeyAfterARestart(t *testing.T) {
	var old [][]byte
	for life := range 2 {
		Run(t, 2, func(r *Rank) {
			allocated, heap := Must(r.Alloc(64, doorbell.ReadWrite)), Must(r.Register(make([]byte, 64), doorbell.ReadWrite))
			if life == 0 && r.Rank() == 1 {
				old = [][]byte{Must(allocated.Key()), Must(heap.Key())}
			}
			for i := 0; life == 1 && i < len(old); i++ {
				Is(Err(r.Import(r.Ctx, old[i])), doorbell.ErrKey)
			}
			r.Sync()
		})
	}
}

func TestOneSidedWhileTheTargetSleepsOrComputes(t *testing.T) {
	Processes(t, 2, func(r *Rank) {
		mine, all := r.Expose("registered", 1<<20)
		done := (*atomic.Uint64)(unsafe.Pointer(&mine[0]))
		if r.Rank() == 1 {
			// With one P and no calls, the responder runs only by preemption.
			defer runtime.GOMAXPROCS(runtime.GOMAXPROCS(1))
			for done.Load() == 0 {
				time.Sleep(100 * time.Millisecond)
			}
			for done.Load() == 1 {
			}
			return
		}
		for phase := range uint64(2) {
			got := make([]byte, 1<<19)
			OK(all[1].Put(r.Ctx, 8, Pattern(len(got), int(phase))))
			OK(all[1].Get(r.Ctx, 8, got))
			Expect(bytes.Equal(got, Pattern(len(got), int(phase))) && Must(all[1].FetchAdd(r.Ctx, 0, 1)) == phase, "phase %d is wrong", phase)
			time.Sleep(150 * time.Millisecond)
		}
	})
}

func TestBothPutAGibibyteAtOnce(t *testing.T) {
	const size = 1 << 30
	resident := func() int {
		var usage unix.Rusage
		OK(unix.Getrusage(unix.RUSAGE_SELF, &usage))
		return int(usage.Maxrss) << 10
	}
	t.Setenv("DOORBELL_BACKEND", cmp.Or(os.Getenv("DOORBELL_BACKEND"), "tcp"))
	Processes(t, 2, func(r *Rank) {
		// The source is never written, so it is all one page of zeros but for its marks.
		source := Must(unix.Mmap(-1, 0, size, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANONYMOUS))
		for at := 0; at < size; at += 64 << 20 {
			source[at+r.Rank()] = byte(1 + at>>26)
		}
		win, before := Must(r.NewWindow(r.Ctx, size)), resident()
		OK(win.Put(r.Ctx, 1-r.Rank(), 0, source))
		r.Sync()
		for at := 0; at < size; at += 64 << 20 {
			Expect(win.Bytes()[at+1-r.Rank()] == byte(1+at>>26), "the mark at %d is wrong", at)
		}
		Expect(resident()-before < size+64<<20, "%d MiB were taken beyond the window", (resident()-before-size)>>20)
		OK(unix.Munmap(source))
	})
}

// Every operation fails cleanly or has its effect, and the next one connects anew.
func TestConnectionsThatKeepBreaking(t *testing.T) {
	Run(t, 1, func(r *Rank) {
		win, broken := Must(r.NewWindow(r.Ctx, 100_000)), 0
		for round := range 300 {
			want, got := Pattern(round*300, round), make([]byte, round*300)
			if err := errors.Join(win.Put(r.Ctx, 0, 0, want), win.Get(r.Ctx, 0, 0, got)); err != nil {
				Is(err, doorbell.ErrPeerLost)
				broken++
			} else {
				Expect(bytes.Equal(got, want), "round %d has the wrong bytes", round)
			}
		}
		Expect(broken > 0 && broken < 250, "%d of 300 rounds broke", broken)
	}, doorbell.WithBackend("chaos"), doorbell.WithOption("chaos_seed", "4"), doorbell.WithOption("chaos_break", "100"))
}

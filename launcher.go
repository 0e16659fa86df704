package doorbell

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"math"
	"net"
	"os"
	"strconv"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/doorbell/doorbell/internal/control"
	"github.com/doorbell/doorbell/internal/pmi"
)

// launcher is the variables in which one gives a process its place. The first whose size is set counts,
// since mpiexec and mpirun may themselves run under Slurm.
type launcher struct{ rank, size, advice string }

var launchers = []launcher{
	{"PMI_RANK", "PMI_SIZE", "this launcher offers no PMI_FD, so export them to every rank"},
	{"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "mpirun passes them on with -x MASTER_ADDR -x DOORBELL_TOKEN"},
	{"SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "export them before srun, or use srun --mpi=pmi2, which needs neither"},
}

// otherRanks are the variables in which launchers that Join does not understand give a rank.
var otherRanks = []string{"PMIX_RANK", "PMI_RANK", "PMI_ID", "PALS_RANKID", "ALPS_APP_PE", "MV2_COMM_WORLD_RANK", "JSM_NAMESPACE_RANK", "FLUX_TASK_RANK"}

// place finds this process's rank, the size of its job, where rank 0 listens, and the token.
func (s *settings) place(ctx context.Context, c *control.Config) error {
	switch {
	case s.get("RANK") != "" || s.get("WORLD_SIZE") != "":
		return s.placeBy(launcher{rank: "RANK", size: "WORLD_SIZE"}, c)
	case s.get("PMI_FD") != "" || s.get("PMI_PORT") != "":
		if err := s.placeByPMI(ctx, c); err != nil {
			return fmt.Errorf("joining through the launcher's PMI: %w", err)
		}
		return nil
	}
	for _, l := range launchers {
		if size := s.get(l.size); size == "1" {
			c.Size = 1
			return nil
		} else if size != "" {
			return s.placeBy(l, c)
		}
	}
	for _, name := range otherRanks {
		if s.get(name) != "" {
			return fmt.Errorf("%w: %s is set, but that launcher is not supported; "+
				"set RANK, WORLD_SIZE, MASTER_ADDR and DOORBELL_TOKEN", ErrInvalid, name)
		}
	}
	c.Size = 1
	return nil
}

func (s *settings) rankBy(l launcher) (rank, size int, err error) {
	if size, err = s.number(l.size, 1, MaxRanks); err != nil {
		return 0, 0, err
	}
	rank, err = s.number(l.rank, 0, size-1)
	return rank, size, err
}

func (s *settings) placeBy(l launcher, c *control.Config) (err error) {
	if c.Rank, c.Size, err = s.rankBy(l); err != nil || c.Size == 1 {
		return err
	}
	var noToken error
	c.MasterHost, c.MasterPort, err = s.master()
	c.Token, noToken = s.token()
	if err = errors.Join(err, noToken); err != nil && l.advice != "" {
		return fmt.Errorf("%s is %d, and a job needs MASTER_ADDR and DOORBELL_TOKEN; %s: %w", l.size, c.Size, l.advice, err)
	}
	return err
}

// launched is what PMI said. A process can ask only once, so a later Join meets at the same place.
var launched struct {
	sync.Mutex
	first *control.Config
	err   error
}

func (s *settings) placeByPMI(ctx context.Context, c *control.Config) error {
	l := &launched
	l.Lock()
	defer l.Unlock()
	if l.first == nil {
		l.err = s.askLauncher(ctx, c)
		l.first = new(*c)
	}
	c.Rank, c.Size, c.MasterHost, c.MasterPort, c.Token = l.first.Rank, l.first.Size, l.first.MasterHost, l.first.MasterPort, l.first.Token
	return l.err
}

func (s *settings) askLauncher(ctx context.Context, c *control.Config) (err error) {
	conn, err := s.dialLauncher(ctx)
	if err != nil {
		return err
	}
	defer conn.Close()
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	defer func() {
		if !stop() && err != nil {
			err = fmt.Errorf("%w; not every rank has called Join: %v", ctx.Err(), err)
		}
	}()
	client := pmi.New(conn)
	if s.get("PMI_FD") != "" {
		client.Rank, client.Size, err = s.rankBy(launchers[0])
	} else if id, bad := s.number("PMI_ID", 0, math.MaxInt32); bad != nil {
		err = bad
	} else {
		err = client.Attach(id)
	}
	if err != nil {
		return err
	} else if c.Rank, c.Size = client.Rank, client.Size; c.Rank < 0 || c.Rank >= c.Size || c.Size > MaxRanks {
		return fmt.Errorf("%w: it says that this is rank %d of %d", ErrProtocol, c.Rank, c.Size)
	}
	if err = client.Init(s.get("PMI_JOBID")); err == nil && c.Size > 1 {
		err = s.share(ctx, client, c)
	}
	if err != nil {
		return err
	}
	return client.Finalize()
}

// share has rank 0 listen, and every rank learn where.
func (s *settings) share(ctx context.Context, client *pmi.Client, c *control.Config) (err error) {
	var invitation control.Invitation
	var encoded []byte
	if c.Rank == 0 {
		oneHost := s.get("MPI_LOCALNRANKS") == strconv.Itoa(c.Size) || s.get("MPI_LOCALNRANKS") == "" && s.get("SLURM_STEP_NUM_NODES") == "1"
		c.Token = s.get("DOORBELL_TOKEN")
		if invitation, err = c.Invite(oneHost && c.Interface == nil); err != nil {
			return err
		}
		encoded, _ = json.Marshal(invitation) // it is only strings
	}
	if encoded, err = client.Broadcast(encoded); err != nil {
		return err
	}
	if json.Unmarshal(encoded, &invitation) != nil || len(invitation.Tries) == 0 {
		return fmt.Errorf("%w: rank 0's value is no invitation", ErrProtocol)
	}
	return c.Follow(ctx, &invitation)
}

func (s *settings) dialLauncher(ctx context.Context) (net.Conn, error) {
	if s.get("PMI_FD") == "" {
		return new(net.Dialer).DialContext(ctx, "tcp", s.get("PMI_PORT"))
	}
	fd, err := s.number("PMI_FD", 0, math.MaxInt32)
	if err != nil {
		return nil, err
	}
	if _, err := unix.Getsockname(fd); err != nil {
		return nil, fmt.Errorf("%w: PMI_FD is %d, which is no open socket; a wrapper may have closed it: %w", ErrInvalid, fd, err)
	}
	file := os.NewFile(uintptr(fd), "PMI_FD")
	defer file.Close()
	return net.FileConn(file)
}

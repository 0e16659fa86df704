package doorbell

import (
	"context"
	"encoding/json"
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
	if l.err == nil {
		return nil
	} else if c.Listener != nil {
		_ = c.Listener.Close() // nothing was written
	}
	return fmt.Errorf("joining through the launcher's PMI: %w", l.err)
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

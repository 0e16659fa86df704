package doorbell

import (
	"errors"
	"fmt"

	"github.com/doorbell/doorbell/internal/control"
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

// place reads this process's rank, the size of its job, where rank 0 listens, and the token.
// It reports whether those are for placeByPMI to find instead.
func (s *settings) place(c *control.Config) (byPMI bool, err error) {
	switch {
	case s.get("RANK") != "" || s.get("WORLD_SIZE") != "":
		return false, s.placeBy(launcher{rank: "RANK", size: "WORLD_SIZE"}, c)
	case s.get("PMI_FD") != "" || s.get("PMI_PORT") != "":
		return true, nil
	}
	for _, l := range launchers {
		if size := s.get(l.size); size == "1" {
			c.Size = 1
			return false, nil
		} else if size != "" {
			return false, s.placeBy(l, c)
		}
	}
	for _, name := range otherRanks {
		if s.get(name) != "" {
			return false, fmt.Errorf("%w: %s is set, but that launcher is not supported; "+
				"set RANK, WORLD_SIZE, MASTER_ADDR and DOORBELL_TOKEN", ErrInvalid, name)
		}
	}
	c.Size = 1
	return false, nil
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

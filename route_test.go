package doorbell

import (
	"encoding/json"
	"errors"
	"net"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/doorbell/doorbell/internal/control"
)

func holderOf(c card) *Process {
	p := &Process{mesh: new(control.Mesh), mine: c}
	for _, w := range c.Wires {
		p.devices = append(p.devices, opened{wire: w})
	}
	return p
}

// Two ranks that read each other's cards pick the same wire, and fail only if they share none.
func FuzzCard(f *testing.F) {
	mine := card{"here", []wire{{"shm/here", "shm", 100, true}, {"roce", "verbs", 60, false}, {"ip", "tcp", 10, false}}}
	sound, _ := json.Marshal(mine)
	f.Add(sound)
	f.Add([]byte(`{"Wires":[{"Name":"ip","Priority":60},{"Name":"roce","Priority":10},{"Name":"roce"}]}`))
	f.Add([]byte(`{"Wires":[{"Name":"other"}]}`))
	f.Add([]byte(`{"Host":1}`))
	f.Fuzz(func(t *testing.T, encoded []byte) {
		var theirs card
		i, err := holderOf(mine).readCard(1, encoded, &theirs)
		if errors.Is(err, ErrProtocol) {
			return
		}
		shared := slices.ContainsFunc(theirs.Wires, func(w wire) bool { return w.Name == "shm/here" || w.Name == "roce" || w.Name == "ip" })
		j, theirErr := holderOf(theirs).readCard(0, sound, new(card))
		if !shared && (!errors.Is(err, ErrUnusable) || !errors.Is(theirErr, ErrUnusable)) ||
			shared && (err != nil || theirErr != nil || mine.Wires[i].Name != theirs.Wires[j].Name) {
			t.Errorf("one picks wire %d (%v), and the other wire %d (%v)", i, err, j, theirErr)
		}
	})
}

// A launcher's variables give a place in a job, or an error that names one of them.
func FuzzPlace(f *testing.F) {
	f.Add("1", " 2 ", "host", "")
	f.Add("0", "2", "[::1]:7", "7")
	f.Add("2", "2", "host:7", "8")
	f.Fuzz(func(t *testing.T, rank, size, host, port string) {
		var c control.Config
		s := &settings{values: map[string]string{"RANK": rank, "WORLD_SIZE": size, "MASTER_ADDR": host, "MASTER_PORT": port, "DOORBELL_TOKEN": "x"}}
		if err := s.placeBy(launcher{rank: "RANK", size: "WORLD_SIZE"}, &c); err != nil {
			if !errors.Is(err, ErrInvalid) || !slices.ContainsFunc([]string{"RANK", "WORLD_SIZE", "MASTER_"}, func(name string) bool { return strings.Contains(err.Error(), name) }) {
				t.Error(err)
			}
			return
		}
		h, p, _ := net.SplitHostPort(net.JoinHostPort(c.MasterHost, c.MasterPort))
		n, _ := strconv.ParseUint(p, 10, 16)
		if c.Rank < 0 || c.Rank >= c.Size || c.Size > MaxRanks || c.Size > 1 && (h == "" || !strings.Contains(host, h) || n == 0) {
			t.Errorf("it is rank %d of %d, with rank 0 at %q, port %q", c.Rank, c.Size, c.MasterHost, c.MasterPort)
		}
	})
}

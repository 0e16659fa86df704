package pmi_test

import (
	"bufio"
	"bytes"
	"fmt"
	"io"
	"net"
	"strings"
	"sync"
	"testing"

	"github.com/doorbell/doorbell/hal"
	"github.com/doorbell/doorbell/internal/pmi"
	. "github.com/doorbell/doorbell/internal/testjob"
)

// stingy is a launcher of PMI-1 that cuts each value short at its limit. Real launchers are tested in package rig.
type stingy struct {
	limit   int
	values  sync.Map
	barrier sync.WaitGroup
}

func (l *stingy) serve(conn net.Conn) {
	for lines := bufio.NewScanner(conn); lines.Scan(); {
		said := make(map[string]string)
		for field := range strings.FieldsSeq(lines.Text()) {
			key, value, _ := strings.Cut(field, "=")
			said[key] = value
		}
		answer := map[string]string{
			"init": "response_to_init rc=0", "get_maxes": fmt.Sprint("maxes vallen_max=", l.limit), "get_my_kvsname": "my_kvsname kvsname=job",
			"put": "put_result rc=0", "barrier_in": "barrier_out", "finalize": "finalize_ack",
		}[said["cmd"]]
		switch said["cmd"] {
		case "put":
			l.values.Store(said["key"], said["value"][:min(len(said["value"]), l.limit-1)])
		case "barrier_in":
			l.barrier.Done()
			l.barrier.Wait()
		case "get":
			value, _ := l.values.Load(said["key"])
			answer = fmt.Sprint("get_result rc=0 value=", value)
		}
		fmt.Fprintf(conn, "cmd=%s\n", answer)
	}
}

// Case L2.
func TestValuesLongerThanTheLaunchersLimit(t *testing.T) {
	for _, limit := range []int{100, 16} {
		for _, size := range []int{0, 47, 48, 1000} {
			l, value := &stingy{limit: limit}, Pattern(size, limit)
			l.barrier.Add(2)
			var ranks sync.WaitGroup
			for rank := range 2 {
				near, far := net.Pipe()
				go l.serve(far)
				ranks.Go(func() {
					defer near.Close()
					c := pmi.New(near)
					c.Rank = rank
					OK(c.Init(""))
					got := Must(c.Broadcast(value[:size*(1-rank)]))
					Expect(bytes.Equal(got, value), "rank %d got %d bytes of %d, with a limit of %d", rank, len(got), size, limit)
					OK(c.Finalize())
				})
			}
			ranks.Wait()
		}
	}
}

func scripted(answers string) *pmi.Client {
	c := pmi.New(struct {
		io.Reader
		io.Writer
	}{strings.NewReader(answers), io.Discard})
	c.Rank = 1
	return c
}

func TestRefusalsAreQuoted(t *testing.T) {
	Says(scripted("cmd=response_to_init rc=-1 msg=\x1b[2J\n").Init(""), hal.ErrProtocol, `rc=-1 msg=\x1b[2J`)
	Says(scripted("cmd=response_to_init rc=0\n999999").Init("1.0"), hal.ErrProtocol, `"999999"`)
	Says(scripted("cmd=response_to_init rc=0\n").Init(""), io.EOF, "waiting for maxes")
}

func FuzzLauncher(f *testing.F) {
	f.Add("cmd=response_to_init rc=0\ncmd=maxes vallen_max=9\ncmd=my_kvsname kvsname=a\ncmd=barrier_out\ncmd=get_result value=YWJj.\n", "")
	f.Add("cmd=response_to_init\n22    cmd=fullinit-response;23    cmd=kvs-fence-response;33    cmd=kvs-get-response;value=YWJj.;", "1.0")
	f.Fuzz(func(t *testing.T, answers, job string) {
		if c := scripted(answers); c.Init(job) == nil {
			if value, _ := c.Broadcast(nil); len(value) > len(answers) {
				t.Errorf("%d bytes came of %d", len(value), len(answers))
			}
		}
	})
}

package hwprobe

import (
	"bytes"
	"errors"
	"slices"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/am"
	"github.com/doorbell/doorbell/coll"
	"github.com/doorbell/doorbell/internal/either"
	"github.com/doorbell/doorbell/tag"
)

func (c *checker) at(rank int) doorbell.Endpoint {
	return doorbell.Endpoint{Rank: rank, Worker: c.api.Endpoint().Worker}
}

func (c *checker) waitAll(all ...either.Pending) (err error) {
	for _, p := range all {
		err = errors.Join(err, p.Wait(c.ctx))
	}
	return err
}

// activeMessages has the next rank's handler send back the origin's rank, the header and the payload.
func (c *checker) activeMessages() error {
	messages := c.api.Messages()
	messages.Handle(1, func(m *am.Message) error {
		return m.Land(make([]byte, m.Size), func(m *am.Message, err error) error {
			return errors.Join(err, m.Reply(slices.Concat([]byte(m.From.String()), m.Header, m.Data)))
		})
	})
	messages.Handle(2, func(*am.Message) error { return nil })
	for _, n := range checkSizes {
		var reply []byte
		header, data := pattern(n%am.MaxHeader, -1), pattern(n, c.job.Rank())
		if err := messages.Call(c.at(c.next()), 1, header, data, &reply).Wait(c.ctx); err != nil {
			return err
		}
		c.expect(bytes.Equal(reply, slices.Concat([]byte(c.api.Endpoint().String()), header, data)), "the reply to a call of %d bytes is wrong", n)
	}
	err := messages.Call(c.at(c.next()), 2, nil, make([]byte, am.MaxLent+1), nil).Wait(c.ctx)
	c.expect(errors.Is(err, doorbell.ErrDeclined), "a declined message gave %v", err)
	return c.api.Barrier(c.ctx)
}

// taggedMessages receives in reverse, each message into every other byte of its buffer.
func (c *checker) taggedMessages() error {
	tags, sends := c.api.Tags(7), []either.Pending{}
	for i, n := range checkSizes {
		to := tag.Envelope{To: c.at(c.next()), Tag: uint64(i), Imm: uint64(n), Sync: i%3 == 2}
		sends = append(sends, tags.Send(to, doorbell.Bytes(pattern(n, c.job.Rank()))))
	}
	for i, n := range slices.Backward(checkSizes) {
		var status tag.Status
		got, want := make([]byte, 2*n), make([]byte, 2*n)
		for at, b := range pattern(n, c.previous()) {
			want[2*at] = b
		}
		m := tag.Match{From: doorbell.Endpoint{Rank: tag.Any}, Tag: 0xff00 | uint64(i), Ignore: 0xff00}
		if err := tags.Recv(m, doorbell.Strided(0, 1, doorbell.Level{Count: n, Stride: 2}).In(got), &status).Wait(c.ctx); err != nil {
			return err
		}
		c.expect(bytes.Equal(got, want) && status == tag.Status{From: c.at(c.previous()), Tag: uint64(i), Imm: uint64(n), Size: n},
			"a tagged message of %d bytes is wrong, with the status %+v", n, status)
	}
	if err := c.waitAll(sends...); err != nil {
		return err
	}
	return c.api.Barrier(c.ctx)
}

// collectives runs each at a small size and a large one. Rank r gives r+i as its element i.
func (c *checker) collectives() error {
	g, rank, n := c.api.World(), c.job.Rank(), c.job.Size()
	series := func(count int, f func(i int) int) []int64 {
		s := make([]int64, count)
		for i := range s {
			s[i] = int64(f(i))
		}
		return s
	}
	for _, count := range []int{3, 2100} {
		root, mine := count%n, series(n*count, func(i int) int { return rank + i })
		sums := series(n*count, func(i int) int { return n*i + n*(n-1)/2 })
		firsts := series(n*count, func(i int) int { return i/count + i%count })
		own := series(count, func(i int) int { return root + rank*count + i })
		for _, call := range []struct {
			kind coll.Kind
			make func(dst []int64) coll.Call
			want []int64
		}{
			{coll.KindScatter, func(dst []int64) coll.Call { return coll.Scatter(dst, mine, root) }, own},
			{coll.KindGather, func(dst []int64) coll.Call { return coll.Gather(dst, mine[:count], root) }, firsts},
			{coll.KindReduce, func(dst []int64) coll.Call { return coll.Reduce(dst, mine, coll.Sum, root) }, sums},
			{coll.KindAllreduce, func(dst []int64) coll.Call { return coll.Allreduce(dst, mine, coll.Sum) }, sums},
			{coll.KindReduceScatter, func(dst []int64) coll.Call { return coll.ReduceScatter(dst, mine, coll.Sum) }, sums[rank*count:][:count]},
			{coll.KindAllgather, func(dst []int64) coll.Call { return coll.Allgather(dst, mine[:count]) }, firsts},
			{coll.KindAlltoall, func(dst []int64) coll.Call { return coll.Alltoall(dst, mine) },
				series(n*count, func(i int) int { return i/count + rank*count + i%count })},
			{coll.KindBroadcast, func(dst []int64) coll.Call { return coll.Broadcast(append(dst[:0], mine...), root) },
				series(n*count, func(i int) int { return root + i })},
		} {
			got := make([]int64, len(call.want))
			if err := g.Start(call.make(got)).Wait(c.ctx); err != nil {
				return err
			}
			unused := rank != root && (call.kind == coll.KindGather || call.kind == coll.KindReduce)
			c.expect(unused || slices.Equal(got, call.want), "%v into %d elements is wrong", call.kind, len(got))
		}
	}
	return nil
}

// rootAlone has the first of the even ranks, and of the odd ones, sum their numbers.
func (c *checker) rootAlone() error {
	rank, sum, want := c.job.Rank(), []int{0}, 0
	half, err := c.api.World().Split(c.ctx, rank%2, 0)
	if err != nil {
		return err
	}
	half.Handle(1, func(in *coll.Invitation) (coll.Call, error) {
		return coll.Reduce(nil, []int{rank}, coll.Sum, in.Root), nil
	})
	if half.Rank() == 0 {
		if err := half.Start(coll.Reduce(sum, []int{rank}, coll.Sum, 0).Invite(1, nil)).Wait(c.ctx); err != nil {
			return err
		}
		for member := rank; member < c.job.Size(); member += 2 {
			want += member
		}
		c.expect(sum[0] == want, "the ranks of a group sum to %d, not %d", sum[0], want)
	}
	return errors.Join(c.api.Barrier(c.ctx), half.Close())
}

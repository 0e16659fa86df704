package coll

import (
	"encoding/binary"
	"errors"
	"slices"
	"sync"
	"unsafe"

	"github.com/doorbell/doorbell/hal"
)

// boardAfter is how many calls that would suit a board a group makes before it gets one,
// so that short-lived groups pay nothing.
const boardAfter = 16

// memory is the sheets of a board, as the device knows them.
type memory struct {
	mu      sync.Mutex // for the goroutine that imports
	region  *hal.Region
	remotes []*hal.Remote
}

func (m *memory) close() {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, remote := range m.remotes {
		remote.Close()
	}
	if m.region != nil {
		_ = m.region.Free() // nothing more can be done about it
	}
	m.region, m.remotes = nil, nil
}

// considerBoard counts a call that suits a board. At the right one, which is the same
// on all ranks, it plans to set the board up. If any rank cannot, all go on with messages.
func (g *WorkerGroup) considerBoard() {
	if g.suited++; g.suited != boardAfter || g.size < 2 || g.size > maxBoard || g.layers().leaders.size > 1 {
		return
	}
	const record = 2 + hal.MaxKey
	node, keys, ready := g.engine.worker.Node(), make([]byte, record*g.size), make([]byte, g.size)
	device, b := node.Devices[node.Route(g.successor())], &board{group: g, memory: new(memory)}
	g.memory = b.memory
	if region, err := device.Alloc(int(unsafe.Sizeof(sheet{})), hal.ReadWrite); err == nil {
		b.region = region
		binary.LittleEndian.PutUint16(keys[g.me*record:], uint16(copy(keys[g.me*record+2:][:hal.MaxKey], region.Key)))
	}
	g.bruckAllgather(&g.team, keys, func(i int) int { return i * record })
	g.then(func() {
		g.pending++
		node.Go(func() {
			var err error
			for i := 0; i < g.size && err == nil; i++ {
				key := keys[i*record:][:record]
				err = b.add(device, i, key[2:][:min(binary.LittleEndian.Uint16(key), hal.MaxKey)])
			}
			g.engine.worker.Schedule(func() {
				if err == nil {
					ready[g.me] = 1
				}
				g.stepEnded(nil)
			})
		})
	})
	g.bruckAllgather(&g.team, ready, func(i int) int { return i })
	g.then(func() {
		if slices.Contains(ready, 0) {
			b.close()
			return
		}
		g.board, b.mine = b, b.sheets[g.me]
	})
}

var errNoSheet = errors.New("no sheet")

// add finds the sheet of the next member. It runs beside the Worker.
func (b *board) add(device hal.Device, member int, key []byte) (err error) {
	g := b.group
	var remote *hal.Remote
	if member != g.me {
		if remote, err = device.Import(g.engine.worker.Node().Peer(g.at(member)), key); err != nil {
			return err
		}
	}
	b.mu.Lock()
	defer b.mu.Unlock()
	if b.region == nil || remote != nil && (remote.Mapping == nil || remote.Access != hal.ReadWrite) {
		if remote != nil {
			remote.Close()
		}
		return errNoSheet
	}
	mem := b.region.Bytes
	if remote != nil {
		b.remotes, mem, b.fence = append(b.remotes, remote), remote.Mapping.Bytes, b.fence || remote.Mapping.Fence
	}
	s, err := sheetOf(mem)
	b.sheets = append(b.sheets, s)
	return err
}

// dropBoard frees the board of a group that has ended.
func (g *WorkerGroup) dropBoard() {
	if b := g.board; b != nil && slices.Contains(g.engine.boards, b) {
		b.leave()
	}
	if g.board = nil; g.memory != nil {
		g.memory.close()
	}
}

package layout

import "github.com/doorbell/doorbell/internal/kernel"

// Pack fills packed with the next bytes.
func (c *Cursor) Pack(packed []byte) { c.exchange(packed, true) }

// Unpack sets the next bytes to those of packed.
func (c *Cursor) Unpack(packed []byte) { c.exchange(packed, false) }

// exchange leaves whole pieces and rows to the loops that know their kind, and does the ends itself.
func (c *Cursor) exchange(packed []byte, pack bool) {
	for len(packed) > 0 {
		var n int
		if c.within == 0 && c.depth > 1 && c.index[0] == 0 {
			n = c.wholeRows(packed, pack)
		} else if c.within == 0 && c.block == 0 {
			n = c.wholePieces(packed, pack)
		}
		if n == 0 {
			run := c.Run()
			if run.Block >= len(packed) {
				run.Block, run.Count = len(packed), 1
			} else if run.Block*run.Count > len(packed) {
				run.Count = len(packed) / run.Block
			}
			exchangeRow(c.Memory()[run.Offset:], packed, run.Block, run.Count, run.Stride, pack)
			n = run.Block * run.Count
			c.Skip(n)
		}
		packed = packed[n:]
	}
}

func exchangeRow(mem, packed []byte, block, count, stride int, pack bool) {
	if pack {
		kernel.CopyRows(packed, mem, kernel.Rows{Block: block, Count: count, DstStride: block, SrcStride: stride})
	} else {
		kernel.CopyRows(mem, packed, kernel.Rows{Block: block, Count: count, DstStride: stride, SrcStride: block})
	}
}

// wholeRows does as many rows of the first level as packed holds, and returns their bytes.
func (c *Cursor) wholeRows(packed []byte, pack bool) (n int) {
	first, start := c.levels[0], c.start
	for row := c.block * first.Count; n+row <= len(packed); n += row {
		exchangeRow(c.mem[start:], packed[n:], c.block, first.Count, first.Stride, pack)
		for i := 1; i < c.depth; i++ {
			l := &c.levels[i]
			if c.index[i]++; c.index[i] < l.Count {
				start += l.Stride
				break
			}
			start, c.index[i] = start-(l.Count-1)*l.Stride, 0
		}
	}
	c.start, c.left = start, c.left-n
	return n
}

// wholePieces does as many pieces or slices as packed holds, and returns their bytes.
func (c *Cursor) wholePieces(packed []byte, pack bool) (n int) {
	i := c.piece
	for ; n < len(packed); i++ {
		var mem []byte
		if c.list != nil {
			mem = c.list[i]
		} else if p := c.pieces[i]; p.Len > 0 {
			mem = c.mem[p.Offset:][:p.Len]
		}
		if len(mem) > len(packed)-n {
			break
		}
		dst, src := mem, packed[n:][:len(mem)]
		if n += len(mem); pack {
			dst, src = src, dst
		}
		if len(src) == 8 {
			kernel.Word(dst, src)
		} else {
			kernel.Copy(dst, src)
		}
	}
	c.piece, c.left = i-1, c.left-n
	c.nextPiece()
	return n
}

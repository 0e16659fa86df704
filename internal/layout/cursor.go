package layout

import "github.com/doorbell/doorbell/internal/kernel"

// Cursor is a position in a Layout. Set the Layout, and call Rewind. One whose
// Layout is a bare Shape gives only offsets.
type Cursor struct {
	Layout
	left   int
	piece  int // the current one of the list or of the pieces
	start  int // of the current block
	length int
	within int
	index  [MaxLevels]int
}

// Run is Count blocks whose starts are Stride apart.
type Run struct{ Offset, Block, Count, Stride int }

// Rewind goes to the first byte.
func (c *Cursor) Rewind() {
	c.left, c.start, c.length, c.within, c.index = c.size, c.offset, c.block, 0, [MaxLevels]int{}
	if c.piece = -1; c.block == 0 {
		c.nextPiece()
	}
}

// Left returns how many bytes lie ahead.
func (c *Cursor) Left() int { return c.left }

// Memory returns what the offset of the next Run counts in.
func (c *Cursor) Memory() []byte {
	if c.list != nil {
		return c.list[c.piece]
	}
	return c.mem
}

// Run returns as much of what lies ahead as one Run can describe. Something must.
func (c *Cursor) Run() Run {
	if c.depth == 0 || c.within > 0 {
		return Run{c.start + c.within, c.length - c.within, 1, 0}
	}
	return Run{c.start, c.length, c.levels[0].Count - c.index[0], c.levels[0].Stride}
}

// Cut returns the start of r as blocks of a size up to its own.
func (r Run) Cut(block int) Run {
	if block < r.Block {
		return Run{r.Offset, block, r.Block / block, block}
	}
	return r
}

// Skip passes n bytes of the next Run.
func (c *Cursor) Skip(n int) {
	c.left -= n
	if c.within += n; c.within < c.length {
		return
	}
	if c.depth == 0 {
		c.within = 0
		c.nextPiece()
		return
	}
	steps := c.within / c.length
	c.within -= steps * c.length
	for i, l := range c.levels[:c.depth] {
		c.start += steps * l.Stride
		if c.index[i] += steps; c.index[i] < l.Count {
			return
		}
		c.start, c.index[i], steps = c.start-l.Count*l.Stride, 0, 1
	}
}

// Pass passes any n of the bytes that are left.
func (c *Cursor) Pass(n int) {
	for n > 0 {
		run := c.Run()
		step := min(n, run.Block*run.Count)
		c.Skip(step)
		n -= step
	}
}

func (c *Cursor) nextPiece() {
	for c.length = 0; c.length == 0 && c.left > 0; {
		if c.piece++; c.list != nil {
			c.length = len(c.list[c.piece])
		} else {
			c.start, c.length = c.pieces[c.piece].Offset, c.pieces[c.piece].Len
		}
	}
}

// Rows returns the largest move of up to n bytes that is regular on both sides, and where it starts
// in dst's Memory. Both cursors have n bytes left. The caller skips what it then moves.
func Rows(dst, src *Cursor, n int) (offset int, from []byte, rows kernel.Rows) {
	d, s := dst.Run(), src.Run()
	rows.Block, rows.Count = min(d.Block, s.Block, n), 1
	if d.Count > 1 || s.Count > 1 {
		d, s = d.Cut(rows.Block), s.Cut(rows.Block)
		rows.Count, rows.DstStride, rows.SrcStride = min(d.Count, s.Count), d.Stride, s.Stride
		if rows.Count*rows.Block > n {
			rows.Count = n / rows.Block
		}
	}
	return d.Offset, src.Memory()[s.Offset:], rows
}

// Move copies the next n bytes of src to those of dst. Both have that many left.
func Move(dst, src *Cursor, n int) {
	for n > 0 {
		offset, from, rows := Rows(dst, src, n)
		to, moved := dst.Memory()[offset:], rows.Count*rows.Block
		switch {
		case src.ahead() >= n:
			dst.Unpack(from[:n])
			src.Skip(n)
			return
		case dst.ahead() >= n:
			src.Pack(to[:n])
			dst.Skip(n)
			return
		case moved < shortRow && n > shortRow:
			moved = through(dst, src, n)
		default:
			kernel.CopyRows(to, from, rows)
			dst.Skip(moved)
			src.Skip(moved)
		}
		n -= moved
	}
}

// shortRow is the size below which pairing two cursors up costs more than a second copy.
const shortRow = 512

// through moves up to n bytes by way of a buffer, and returns how many.
func through(dst, src *Cursor, n int) int {
	var buf [8 * shortRow]byte
	n = min(n, len(buf))
	src.Pack(buf[:n])
	dst.Unpack(buf[:n])
	return n
}

// ahead returns the bytes that are left of the current block.
func (c *Cursor) ahead() int { return c.length - c.within }

package control

import (
	"encoding/binary"
	"fmt"
	"io"

	"github.com/doorbell/doorbell/hal"
)

// After the handshake, a connection carries frames: a kind, a little-endian
// 16-bit length, and that many bytes.
const (
	frameEntry     = iota // while joining: a rank's address, a zero byte, and its card
	frameJob              // while joining: the job's id, and an entry for each rank follows; or a welcome, and the server's entry
	frameAbort            // while joining: why rank 0 gave up
	frameMessage          // for Handler.Receive
	frameHeartbeat        // a sign of life
	frameGoodbye          // the sender has closed its job
	frameLost             // from rank 0: a rank, whether it died, and why
	frameFinished         // to rank 0: the sender lingers
	frameRelease          // from rank 0: every rank lingers or is gone

	frameHead = 3
	maxFrame  = 1<<16 - 1
)

func appendFrame(b []byte, kind byte, body []byte) []byte {
	body = body[:min(len(body), maxFrame)] // only texts can be longer
	return append(binary.LittleEndian.AppendUint16(append(b, kind), uint16(len(body))), body...)
}

func parseHead(head []byte) (kind byte, size int, err error) {
	if head[0] > frameRelease {
		return 0, 0, fmt.Errorf("%w: control frame of kind %d", hal.ErrProtocol, head[0])
	}
	return head[0], int(binary.LittleEndian.Uint16(head[1:])), nil
}

func readFrame(r io.Reader) (kind byte, body []byte, err error) {
	var head [frameHead]byte
	if _, err := io.ReadFull(r, head[:]); err != nil {
		return 0, nil, err
	}
	kind, size, err := parseHead(head[:])
	if err != nil {
		return 0, nil, err
	}
	body = make([]byte, size)
	_, err = io.ReadFull(r, body)
	return kind, body, err
}

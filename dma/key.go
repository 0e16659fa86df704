package dma

import (
	"encoding/binary"
	"fmt"
	"hash/crc32"

	"github.com/doorbell/doorbell/hal"
)

// A key is a keyHeader, then a deviceHeader and the device's own key for each
// device of the owner, then a CRC-32 of all that.
const keyVersion = 1

type keyHeader struct {
	Version uint8
	Access  hal.Access
	Rank    uint32
	Job     uint64
	Size    uint64
}

type deviceHeader struct {
	Wire uint32
	Size uint16
}

func wireOf(d hal.Device) uint32 { return crc32.ChecksumIEEE([]byte(d.Info().Wire)) }

// encodeKey takes the region's handle on each device of the node.
func (m *Memory) encodeKey(handles []*hal.Region) []byte {
	first := handles[0]
	// The headers are of fixed size, so Append cannot fail.
	key, _ := binary.Append(nil, binary.LittleEndian,
		keyHeader{keyVersion, first.Access, uint32(m.node.Rank), m.node.Job, uint64(len(first.Bytes))})
	for i, r := range handles {
		key, _ = binary.Append(key, binary.LittleEndian, deviceHeader{wireOf(m.node.Devices[i]), uint16(len(r.Key))})
		key = append(key, r.Key...)
	}
	return binary.LittleEndian.AppendUint32(key, crc32.ChecksumIEEE(key))
}

// decodeKey describes the region that key names in p. It keeps the slice.
func (m *Memory) decodeKey(key []byte, p *part) error {
	var h keyHeader
	end := len(key) - crc32.Size
	if end < 0 || crc32.ChecksumIEEE(key[:end]) != binary.LittleEndian.Uint32(key[end:]) {
		return fmt.Errorf("%w: these %d bytes are damaged, or no key", hal.ErrKey, len(key))
	}
	n, err := binary.Decode(key[:end], binary.LittleEndian, &h)
	switch {
	case err != nil || h.Version != keyVersion || hal.CheckRegion(int(h.Size), h.Access) != nil:
		return fmt.Errorf("%w: it is not of version %d", hal.ErrKey, keyVersion)
	case h.Job != m.node.Job || int(h.Rank) >= m.node.Size:
		return fmt.Errorf("%w: it is from another job", hal.ErrKey)
	}
	p.rank, p.size, p.access, p.keys = int(h.Rank), int(h.Size), h.Access, key[n:end]
	return nil
}

// deviceKey picks the key for d out of those that decodeKey kept.
func deviceKey(keys []byte, d hal.Device) ([]byte, error) {
	for {
		var h deviceHeader
		n, err := binary.Decode(keys, binary.LittleEndian, &h)
		if err != nil || int(h.Size) > len(keys)-n {
			return nil, fmt.Errorf("%w: it has no part for device %s", hal.ErrKey, d.Info().Name)
		}
		if h.Wire == wireOf(d) {
			return keys[n:][:h.Size], nil
		}
		keys = keys[n+int(h.Size):]
	}
}

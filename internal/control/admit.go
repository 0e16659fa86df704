package control

import (
	"crypto/hmac"
	"crypto/rand"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"time"

	"github.com/doorbell/doorbell/hal"
)

// ErrToken is wrapped when two processes do not have the same token.
var ErrToken = errors.New("wrong token")

// errRefused marks the failures that trying again cannot mend.
var errRefused = errors.New("refused")

// The handshake is three messages of fixed size: the listener's challenge, the
// caller's claim and the listener's verdict. Each side proves that it knows the
// token with an HMAC over both nonces, so the token itself is never sent.
const version = 1

var magic = [8]byte{'d', 'o', 'o', 'r', 'b', 'e', 'l', 'l'}

type challenge struct {
	Magic   [8]byte
	Version uint32
	Nonce   [16]byte
}

type identity struct {
	From, To, Size uint32 // all zero between a client and a server
	Job            uint64 // zero while joining
}

type claim struct {
	Challenge challenge
	Identity  identity
	Proof     [sha256.Size]byte
}

type verdict struct {
	Code  uint32
	Size  uint32
	Proof [sha256.Size]byte
}

const (
	admitted = iota
	wrongToken
	wrongSize
	wrongRank
	rankTaken
)

func newChallenge() challenge {
	c := challenge{Magic: magic, Version: version}
	_, _ = rand.Read(c.Nonce[:]) // never fails
	return c
}

func (c challenge) check() error {
	switch {
	case c.Magic != magic:
		return fmt.Errorf("%w: %w: the other end is not doorbell", errRefused, hal.ErrProtocol)
	case c.Version != version:
		return fmt.Errorf("%w: %w: it speaks version %d, and this program %d", errRefused, hal.ErrProtocol, c.Version, version)
	}
	return nil
}

// prove signs parts, which are of fixed size.
func prove(token, role string, parts ...any) (proof [sha256.Size]byte) {
	mac := hmac.New(sha256.New, []byte(token))
	mac.Write([]byte(role))
	for _, part := range parts {
		_ = binary.Write(mac, binary.LittleEndian, part)
	}
	mac.Sum(proof[:0])
	return proof
}

func put(c net.Conn, v any) error { return binary.Write(c, binary.LittleEndian, v) }
func get(c net.Conn, v any) error { return binary.Read(c, binary.LittleEndian, v) }

// introduce is the caller's side of the handshake.
func introduce(c net.Conn, token string, id identity, limit time.Duration) error {
	_ = c.SetDeadline(time.Now().Add(limit))
	defer c.SetDeadline(time.Time{}) //nolint:errcheck // a failure shows at the next read
	var theirs challenge
	if err := get(c, &theirs); err != nil {
		return err
	}
	if err := theirs.check(); err != nil {
		return err
	}
	mine := newChallenge()
	var v verdict
	if err := errors.Join(put(c, claim{mine, id, prove(token, "caller", theirs, mine, id)}), get(c, &v)); err != nil {
		return err
	}
	want := prove(token, "listener", theirs, mine, id, v.Code, v.Size)
	switch proved := hmac.Equal(v.Proof[:], want[:]); {
	case !proved && id.Size == 0:
		return fmt.Errorf("%w: %w: DOORBELL_TOKEN differs from the server's", errRefused, ErrToken)
	case !proved:
		return fmt.Errorf("%w: %w: DOORBELL_TOKEN differs from that of rank %d", errRefused, ErrToken, id.To)
	case v.Code == wrongSize && id.Size == 0:
		return fmt.Errorf("%w: %w: that is a rank of a job, which takes Join and not Dial", errRefused, hal.ErrInvalid)
	case v.Code == wrongSize && v.Size == 0:
		return fmt.Errorf("%w: %w: that is a server, which takes Dial and not Join", errRefused, hal.ErrInvalid)
	case v.Code == wrongSize:
		return fmt.Errorf("%w: %w: this rank's job has %d ranks, and that of rank %d has %d", errRefused, hal.ErrInvalid, id.Size, id.To, v.Size)
	case v.Code == rankTaken:
		return fmt.Errorf("%w: %w: another process has joined as rank %d", errRefused, hal.ErrInvalid, id.From)
	case v.Code != admitted:
		return fmt.Errorf("%w: the process at that address is not rank %d of this job", errRefused, id.To)
	}
	return nil
}

// admit is the listener's side. It has take reserve the caller's rank, and
// returns that rank. self.From does not count.
func admit(c net.Conn, token string, self identity, take func(rank int) bool) (int, error) {
	_ = c.SetDeadline(time.Now().Add(strangerTime))
	defer c.SetDeadline(time.Time{}) //nolint:errcheck // a failure shows at the next read
	mine := newChallenge()
	var theirs claim
	if err := put(c, mine); err != nil {
		return 0, err
	}
	if err := get(c, &theirs); err != nil {
		return 0, err
	}
	if err := theirs.Challenge.check(); err != nil {
		return 0, err
	}
	id, v := theirs.Identity, verdict{Size: self.Size}
	switch want := prove(token, "caller", mine, theirs.Challenge, id); {
	case !hmac.Equal(theirs.Proof[:], want[:]):
		return 0, errors.Join(ErrToken, put(c, verdict{Code: wrongToken})) // with no proof to attack
	case id.Size != self.Size:
		v.Code = wrongSize
	case id.To != self.To || id.Job != self.Job || id.Size > 0 && (id.From >= id.Size || id.From == id.To):
		v.Code = wrongRank
	case !take(int(id.From)):
		v.Code = rankTaken
	}
	v.Proof = prove(token, "listener", mine, theirs.Challenge, id, v.Code, v.Size)
	_ = put(c, v) // a failure shows at the next read
	if v.Code != admitted {
		return 0, fmt.Errorf("%w: it claims to be rank %d of %d", errRefused, id.From, id.Size)
	}
	return int(id.From), nil
}

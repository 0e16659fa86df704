package table

import (
	"context"
	"fmt"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/am"
)

// The server's handlers. Reads need none.
const (
	askRegion am.ID = iota
	set             // the header is the key
)

// maxValue bounds what a client can make the server allocate.
const maxValue = 16 << 20

// Serve gives a server a cache of that many bytes, which lasts until it is closed.
func Serve(server *doorbell.Server, size int) (*Store, error) {
	region, err := server.Alloc(max(size, 4096), doorbell.ReadOnly)
	if err != nil {
		return nil, err
	}
	key, err := region.Key()
	if err != nil {
		return nil, err
	}
	store := NewStore(region.Bytes())
	server.Messages().Handle(askRegion, func(m *am.Message) error { return m.Reply(key) })
	server.Messages().Handle(set, func(m *am.Message) error {
		if m.Size > maxValue {
			return fmt.Errorf("a value of %d bytes, limit %d", m.Size, maxValue)
		}
		return m.Land(make([]byte, m.Size), func(m *am.Message, err error) error {
			if err != nil {
				return err
			}
			return store.Set(m.Header, m.Data)
		})
	})
	return store, nil
}

// Open returns a reader of the cache at a client's server.
func Open(ctx context.Context, client *doorbell.Client) (*Reader, error) {
	key, err := client.Messages().Call(ctx, doorbell.Endpoint{}, askRegion, nil, nil, nil)
	if err != nil {
		return nil, err
	}
	region, err := client.Import(ctx, key)
	if err != nil {
		return nil, err
	}
	return &Reader{Memory: region}, nil
}

// Set has a client's server store a value, under a key of up to am.MaxHeader bytes.
func Set(ctx context.Context, client *doorbell.Client, key, value []byte) error {
	return client.Messages().Send(ctx, doorbell.Endpoint{}, set, key, value)
}

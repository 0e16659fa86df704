// Cache is a server whose clients read its memory with gets alone. Package table has the layout.
//
//	export DOORBELL_TOKEN=$(openssl rand -hex 16)
//	go run ./examples/cache serve localhost:7000 &
//	echo hello | go run ./examples/cache set localhost:7000 greeting
//	go run ./examples/cache get localhost:7000 greeting
package main

import (
	"context"
	"errors"
	"io"
	"log"
	"os"

	"github.com/doorbell/doorbell"
	"github.com/doorbell/doorbell/examples/cache/table"
)

func main() {
	log.SetFlags(0)
	err := errors.New("usage: cache serve ADDRESS | set ADDRESS KEY <VALUE | get ADDRESS KEY")
	switch args := os.Args[1:]; {
	case len(args) == 2 && args[0] == "serve":
		err = serve(context.Background(), args[1])
	case len(args) == 3 && (args[0] == "set" || args[0] == "get"):
		err = ask(context.Background(), args[0], args[1], []byte(args[2]))
	}
	if err != nil {
		log.Fatal(err)
	}
}

func serve(ctx context.Context, address string) error {
	server, err := doorbell.Listen(ctx, address)
	if err != nil {
		return err
	}
	defer server.Close()
	if _, err := table.Serve(server, 64<<20); err != nil {
		return err
	}
	log.Print("serving at ", server.Addr())
	for {
		rank, err := server.Accept(ctx)
		if err != nil {
			return err
		}
		client, err := server.PeerContext(rank)
		if err != nil {
			return err
		}
		context.AfterFunc(client, func() { log.Print(context.Cause(client)) })
	}
}

func ask(ctx context.Context, verb, address string, key []byte) error {
	client, err := doorbell.Dial(ctx, address)
	if err != nil {
		return err
	}
	defer client.Close()
	if verb == "set" {
		value, err := io.ReadAll(os.Stdin)
		if err != nil {
			return err
		}
		return table.Set(ctx, client, key, value)
	}
	reader, err := table.Open(ctx, client)
	if err != nil {
		return err
	}
	value, err := reader.Get(ctx, key)
	if err == nil {
		_, err = os.Stdout.Write(value)
	}
	return err
}

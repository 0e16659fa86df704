package main

import (
	"context"
	"net"

	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/types/known/wrapperspb"

	"github.com/doorbell/doorbell/examples/cache/table"
)

// window is gRPC's for flow control. A fixed and large one is faster here than its default.
const window = 4 << 20

// serveGRPC answers a unary call with the store's value, as generated code would.
func serveGRPC(listener net.Listener, store *table.Store) (stop func()) {
	server := grpc.NewServer(grpc.InitialWindowSize(window), grpc.InitialConnWindowSize(window), grpc.NumStreamWorkers(8))
	server.RegisterService(&grpc.ServiceDesc{ServiceName: "Cache", Methods: []grpc.MethodDesc{{
		MethodName: "Get",
		Handler: func(_ any, _ context.Context, decode func(any) error, _ grpc.UnaryServerInterceptor) (any, error) {
			var key wrapperspb.BytesValue
			if err := decode(&key); err != nil {
				return nil, err
			}
			value, err := store.Get(key.GetValue())
			return wrapperspb.Bytes(value), err
		},
	}}}, nil)
	go server.Serve(listener) //nolint:errcheck // its clients report a failure
	return server.Stop
}

func dialGRPC(_ context.Context, address string) (getter, error) {
	conn, err := grpc.NewClient("unix:"+address, grpc.WithTransportCredentials(insecure.NewCredentials()),
		grpc.WithInitialWindowSize(window), grpc.WithInitialConnWindowSize(window))
	return func(ctx context.Context, key []byte) ([]byte, error) {
		var value wrapperspb.BytesValue
		err := conn.Invoke(ctx, "/Cache/Get", wrapperspb.Bytes(key), &value)
		return value.GetValue(), err
	}, err
}

// Package ibv is a thin binding to rdma-core's libibverbs, which it loads at run
// time. Without cgo it is empty.
package ibv

// Softroce runs a command in one or two QEMU guests that have the kernel's
// soft-RoCE and this machine's files. It needs no rights, and no RDMA here.
//
//	go run ./rig/softroce -guests 2 -n 2 -- bin/hwprobe check
package main

import (
	"context"
	"crypto/rand"
	"errors"
	"flag"
	"fmt"
	"log"
	"net"
	"os"
	"os/signal"
	"strconv"
	"strings"
	"syscall"
	"time"
)

const usage = `Usage: softroce [FLAG...] [--] COMMAND [ARG...]

Boots guests with a soft-RoCE device, rxe0, and runs COMMAND in each, as root, in
the current folder. This machine's files are there, read-only; $TMPDIR is writable.
The guests are 192.0.2.1 and 192.0.2.2, and $GUEST is 0 or 1. Variables that start
with DOORBELL_ are passed on. The exit code is that of the first to fail.

`

// exitRig is the exit code for a failure of the rig itself.
const exitRig = 125

type options struct {
	guests, ranks int
	mtus          []int
	kvm           bool
	tap           string
	command       []string
}

func main() {
	log.SetFlags(0)
	log.SetPrefix("softroce: ")
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	code, err := run(ctx)
	if stop(); err != nil {
		log.Print(err)
		code = exitRig
	}
	os.Exit(code)
}

func run(ctx context.Context) (int, error) {
	var o options
	flag.Usage = func() { _, _ = fmt.Fprint(flag.CommandLine.Output(), usage); flag.PrintDefaults() }
	flag.IntVar(&o.guests, "guests", 1, "1 or 2")
	flag.IntVar(&o.ranks, "n", 0, "run the command as this many ranks of one job in each guest")
	flag.BoolVar(&o.kvm, "kvm", true, "use KVM where it works")
	flag.StringVar(&o.tap, "tap", "", "plug a lone guest into this tap interface, which then stands for the second")
	mtus := flag.String("mtu", "1500", "the MTU of the guests' link, or one for each guest, with a comma between")
	timeout := flag.Duration("timeout", 30*time.Minute, "end the guests after this long")
	flag.Parse()
	for text := range strings.SplitSeq(*mtus, ",") {
		mtu, err := strconv.Atoi(strings.TrimSpace(text))
		if err != nil || mtu < 1280 || mtu > 9000 {
			return 0, fmt.Errorf("-mtu has %q; it takes 1280 to 9000", text)
		}
		o.mtus = append(o.mtus, mtu)
	}
	if o.command = flag.Args(); len(o.command) == 0 || o.guests < 1 || o.guests > 2 || o.ranks < 0 || o.ranks > 64 {
		return 0, errors.New("it takes a command, 1 or 2 guests, and up to 64 ranks in each; see -help")
	}
	if _, err := net.InterfaceByName(o.tap); o.tap != "" && (err != nil || o.guests != 1) {
		return 0, fmt.Errorf("-tap takes one guest, and an interface from `ip tuntap add NAME mode tap`; it has %q", o.tap)
	}
	kernel, err := prepareKernel(ctx)
	if err != nil {
		return 0, err
	}
	o.kvm = o.kvm && kvmWorks(ctx, kernel)
	ctx, cancel := context.WithTimeoutCause(ctx, *timeout, fmt.Errorf("the guests took over %v", *timeout))
	defer cancel()
	return boot(ctx, kernel, o)
}

func address(guest int) string { return fmt.Sprintf("192.0.2.%d", guest+1) }

var token = rand.Text()

// script returns what a guest runs once it is up.
func (o options) script(guest int) ([]byte, error) {
	dir, err := os.Getwd()
	if err != nil {
		return nil, err
	}
	env := []string{"TMPDIR=/run/tmp", "PATH=" + os.Getenv("PATH") + ":/usr/sbin:/sbin"}
	for _, variable := range os.Environ() {
		if strings.HasPrefix(variable, "DOORBELL_") || strings.HasPrefix(variable, "CI=") {
			env = append(env, variable)
		}
	}
	if o.guests == 2 || o.tap != "" {
		env = append(env, "DOORBELL_TEST_HOSTS="+address(0)+","+address(1), fmt.Sprint("DOORBELL_TEST_HOST=", guest))
	}
	script := "cd " + quote(dir) + " || exit\n"
	if o.ranks == 0 {
		return []byte(script + "exec env " + quote(env...) + " " + quote(o.command...) + "\n"), nil
	}
	env = append(env, fmt.Sprint("WORLD_SIZE=", o.guests*o.ranks), "MASTER_ADDR="+address(0), "DOORBELL_TOKEN="+token)
	for rank := guest * o.ranks; rank < (guest+1)*o.ranks; rank++ {
		script += fmt.Sprintf("env %s RANK=%d %s & pids=\"$pids $!\"\n", quote(env...), rank, quote(o.command...))
	}
	return []byte(script + "for pid in $pids; do wait $pid || exit; done\n"), nil
}

// quote makes each of words one word of a shell command.
func quote(words ...string) string {
	var quoted []string
	for _, word := range words {
		quoted = append(quoted, "'"+strings.ReplaceAll(word, "'", `'\''`)+"'")
	}
	return strings.Join(quoted, " ")
}

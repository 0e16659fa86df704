package launch

import (
	"errors"
	"flag"
	"fmt"
	"os"
)

const usage = `Usage: doorbell-run [--keep-going] -n N PROGRAM [ARG...]

Starts N ranks of PROGRAM on this host and passes signals on to them. The first
rank to fail ends the job, and gives it its exit code. Rank 0 reads the input.
With --keep-going the others run to their end, and the exit code is the same.

Each rank gets RANK, WORLD_SIZE, MASTER_ADDR, MASTER_PORT and a new DOORBELL_TOKEN.

Example:
  doorbell-run -n 4 go run ./examples/hello
`

// Main is the command doorbell-run. It returns the exit code.
func Main() int {
	flags := flag.NewFlagSet("doorbell-run", flag.ContinueOnError)
	flags.Usage = func() {}
	n := flags.Int("n", 0, "")
	keepGoing := flags.Bool("keep-going", false, "")
	switch err := flags.Parse(os.Args[1:]); {
	case errors.Is(err, flag.ErrHelp):
		fmt.Print(usage)
		return 0
	case err != nil:
		fmt.Fprint(os.Stderr, usage)
		return 2
	case flags.NArg() == 0:
		return report(2, fmt.Errorf("no program given\n%s", usage))
	case *n < 1 || *n > MaxRanks:
		return report(2, fmt.Errorf("-n is %d; it takes a number of ranks from 1 to %d", *n, MaxRanks))
	}
	return report(keep(func() int { return report(Ranks(*n, flags.Args(), *keepGoing)) }))
}

func report(code int, err error) int {
	if err != nil {
		fmt.Fprintln(os.Stderr, "doorbell-run:", err)
	}
	return code
}

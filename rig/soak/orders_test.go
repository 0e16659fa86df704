package soak_test

import "time"

// Each rank has three actors. The first two are on lanes: with the same actor of every other
// rank they go through rounds of one plan, until trouble ends the lane's epoch.
const (
	sharedLane = iota
	workerLane
	loner // a second user of the Shared API, which waits for no other actor
	actors
	lanes = loner

	ranks = 4
)

// terms is what holds for one job.
type terms struct {
	Seed      uint64
	Master    string
	Hosts     [ranks]string // where each rank's server listens
	Run       int           // scales the length of series, rallies and visits
	Timeout   time.Duration // after which a silent peer is given up
	Cancels   bool          // calls are cancelled
	Resets    bool          // connections to living peers may fail
	Withdraws bool          // memory is withdrawn
}

// order goes from the conductor to a rank, on a socket that no fault touches.
type order struct {
	Verb        int
	Terms       terms
	Lane, Epoch int
	Ranks       []int
}

const (
	join  = iota // a job on those terms
	begin        // an epoch of those ranks
	abort        // the lane's epoch; what waits for one of those ranks must fail unaided
	halt         // the loner
	leave        // the job
)

// report goes the other way.
type report struct {
	Verb         int
	Actor, Epoch int
	Text         string
	Steps        [actors]int
	Counts       map[string]int // since the last
	Growth       [2]heap        // during the job, and over all jobs

	from *member
}

const (
	tally = iota
	idle  // the actor waits for orders
	left  // the job is closed, and nothing has leaked
	ended // the process has

	// Troubles. They end the epoch that they name.
	lost      // ErrPeerLost
	broken    // a consequence of another's trouble
	stale     // ErrKey, which only a rank may see that has outlived its job
	cancelled // a collective, on purpose
)

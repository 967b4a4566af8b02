package worker

import "time"

// The waits that have nothing to do with the driver. cmode/timeouts.go has the others.
const (
	checkDeadline = 33 * time.Second // on the submit host
	// placementTimeout is how long a task waits for the others to ask. Another plugin may hold them up.
	placementTimeout = 5 * time.Minute
	// releaseTimeout is how long a step's worker waits for the release once the tasks have gone.
	releaseTimeout = 2 * time.Second
	// shortStep is how long a worker stays that is not needed for the whole step. A step that ends
	// within this time is released by the same worker, without a second start of the driver.
	shortStep = time.Second

	nameTimeout = time.Second // for the name of a job's user

	// askAgain is the pause after squeue or scontrol has failed.
	askAgain = time.Second

	// Slurm's defaults for UnkillableStepTimeout and MessageTimeout.
	usualStepLimit      = time.Minute
	usualMessageTimeout = 10 * time.Second
)

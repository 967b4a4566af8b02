package mps

import (
	"cmp"
	"fmt"

	"gpu_cmode/internal/rundir"
)

// This file is for the command gpu-cmode. None of it runs for a job.

// Status is what an administrator should know of MPS on one GPU.
type Status struct {
	*Held          // the daemon that serves it, or nil
	Warning string // daemons keep failing to start
}

func (k *Keeper) Status(device int) (s Status) {
	if held, _ := k.held(k.Dir.Steps(), []int{device}); len(held) > 0 { // CheckRecords reports the error
		s.Held, held[0].Died = held[0], held[0].HasDied()
	}
	s.Warning = k.failureWarning(device)
	return s
}

// CheckRecords returns an error if one of these steps has a record that cannot be read.
func (k *Keeper) CheckRecords(steps ...string) (first error) {
	for _, step := range steps {
		_, err := List(k.Dir.Step(step))
		first = cmp.Or(first, err)
	}
	return first
}

func (k *Keeper) failureWarning(device int) string {
	var failed failedStarts
	if _, err := rundir.Read(k.failedStartsPath(device), &failed); err != nil {
		return err.Error() + ": remove it"
	}
	if failed.Count < 2 {
		return ""
	}
	return fmt.Sprintf("the last %d MPS daemons did not start, the latest for job %d: see slurmd's log, and try a job with mps", failed.Count, failed.Job)
}

// CheckPrograms returns an error unless the node has both of NVIDIA's programs, and can trust them.
func CheckPrograms(nvidiaPath []string) error {
	_, err := findPrograms(nvidiaPath)
	return err
}

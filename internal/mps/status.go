package mps

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"gpu_cmode/internal/rundir"
	"gpu_cmode/internal/timed"
)

// This file is for the command gpu-cmode. None of it runs for a job.

// Status is what an administrator should know of MPS on one GPU.
type Status struct {
	*Held          // the daemon that serves it, or nil
	Silent  bool   // that daemon runs, but does not answer
	Err     error  // a daemon that no step holds is in the way
	Warning string // daemons keep failing to start
}

// Trouble returns what is wrong with the daemon that a running job has on the GPU, or "".
func (s Status) Trouble() string {
	switch {
	case s.Held != nil && s.Died:
		return "has died"
	case s.Silent:
		return "does not answer"
	}
	return ""
}

// Summary is what the table of gpu-cmode status adds to the GPU's mode.
func (s Status) Summary() string {
	switch {
	case s.Held == nil:
		return ""
	case s.Trouble() != "":
		return fmt.Sprintf(", mps (! pid %d %s)", s.PID, s.Trouble())
	}
	return fmt.Sprintf(", mps (pid %d)", s.PID)
}

// Warnings are for gpu-cmode check. None is a fault, since a user can cause them all.
func (s Status) Warnings() (warnings []string) {
	if s.Trouble() != "" {
		const format = "the MPS daemon of job %d %s; that harms only this job, and what is left goes with its steps"
		warnings = append(warnings, fmt.Sprintf(format, s.Job(), s.Trouble()))
	}
	if s.Warning != "" {
		warnings = append(warnings, s.Warning)
	}
	return warnings
}

// Status waits for a daemon's answer no longer than timeout.
func (k *Keeper) Status(device int, timeout time.Duration) (s Status) {
	if held, _ := k.held(k.Dir.Steps(), []int{device}); len(held) > 0 { // CheckRecords reports the error
		s.Held, held[0].Died = held[0], held[0].HasDied()
		s.Silent = !s.Died && !k.answers(s.Daemon, timeout)
	}
	// Its last step may have ended meanwhile, and stopped it.
	if s.Trouble() != "" {
		if held, _ := k.held(k.Dir.Steps(), []int{device}); len(held) == 0 || !s.isSame(held[0].Daemon) {
			s = Status{}
		}
	}
	left, _ := k.copiesIn(k.ended())
	for _, d := range left {
		if d.has(device) && (s.Held == nil || !d.isSame(s.Daemon)) && d.hasProcesses() {
			s.Err = fmt.Errorf("the MPS daemon of job %d (process %d) has outlived its steps, "+
				"and keeps other jobs from the GPU: "+
				"run gpu-cmode reset, and if that cannot stop it, reboot the node", d.Job(), d.PID)
		}
	}
	s.Warning = k.failureWarning(device)
	return s
}

// answers asks a daemon what a step that joins it would, but from outside its job.
func (k *Keeper) answers(d Daemon, timeout time.Duration) bool {
	ctx, stop := timed.Limit(timeout, context.DeadlineExceeded)
	defer stop()
	answered, _ := timed.Start(func() (bool, error) {
		dir := d.findDirectory(d.processes(nil))
		defer dir.close()
		return d.untraceable().tell(ctx, areYouThere, dir, k.NvidiaPath) == nil, nil
	}).Wait(ctx)
	return answered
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
	const format = "the last %d MPS daemons did not start, the latest for job %d: " +
		"see slurmd's log, and try a job with mps"
	return fmt.Sprintf(format, failed.Count, failed.Job)
}

// CheckPrograms returns an error unless the node has both of NVIDIA's programs, and can trust them.
func CheckPrograms(nvidiaPath []string) error {
	_, err := findPrograms(nvidiaPath)
	return err
}

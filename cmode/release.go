package cmode

import (
	"fmt"
	"os"
	"slices"

	"gpu_cmode/internal/nvidia"
)

// This file selects GPUs to put back: at a step's end, and at a job's end.

// Release puts back the GPUs of a step that is ending. It returns an error for each GPU that it
// leaves for later, and for each MPS daemon that has died under the step.
func (n *Node) Release(step Step) (failures []error) {
	ctx, stop := n.limits.end.start()
	defer stop()
	n.steps.memory.beginRelease(step)

	var gpus []selected
	folders := slices.DeleteFunc(n.dir.Steps(), func(folder string) bool { return !n.steps.memory.isEnding(folder) })
	known := n.steps.memory.endingGPUs()
	for device, gpu := range known {
		gpus = append(gpus, n.selectGPU(device, &gpu.record))
		folders = append(folders, gpu.ours.Folder)
	}
	devices, err := n.records.devices()
	if err != nil {
		failures = append(failures, err)
	}
	for _, device := range devices {
		r, _ := n.records.load(device) // a record that cannot be read may be another job's, so only the epilog reports it
		if _, ok := known[device]; ok || r == nil {
			continue
		}
		if slices.ContainsFunc(r.Claims, func(c claim) bool { return n.steps.memory.isEnding(c.Folder) }) {
			gpus = append(gpus, n.selectGPU(device, r))
		}
	}
	slices.SortFunc(gpus, func(a, b selected) int { return a.device - b.device })

	deaths, notStopped := n.daemons.Release(folders)
	return slices.Concat(failures, deaths, notStopped, n.startRestoring(gpus)(ctx))
}

// Epilog is the result of EndJob.
type Epilog struct {
	Failures []error // one for each GPU or daemon that is left
	Drain    bool
	// Background, if not nil, waits for the restore of other jobs' GPUs, where the last attempt hung in the driver.
	// Call it once the job no longer waits for this process.
	Background func()
}

// EndJob is a job's epilog. It stops that job's MPS daemons, and puts back every GPU that has a
// dead claim of any job.
func (n *Node) EndJob(job uint32) (e Epilog) {
	ctx, stop := n.limits.epilog.start()
	defer stop()
	devices, err := n.records.devices()
	if err == nil {
		err = n.Notes.remove(job)
	}
	if err != nil {
		return Epilog{Failures: []error{err}}
	}
	e.Failures = n.daemons.Repair(n.daemons.LeftAfter(job))

	var now, later []selected
	for _, device := range devices {
		r, err := n.records.load(device)
		if err != nil {
			e.Failures = append(e.Failures, err)
		}
		dead := n.deadClaims(device, r)
		if len(dead) == 0 {
			continue
		}
		gpu := n.selectGPU(device, r)
		gpu.ifFree = !slices.ContainsFunc(dead, func(c claim) bool { return c.Job == job })
		switch {
		case !gpu.ifFree || !r.lastAttemptHung() || n.settings.Drain:
			now = append(now, gpu)
		case !n.records.isBusy(device):
			n.log(fmt.Sprintf("end of %s: %s (%s): trying again to restore %s, in the background",
				dead[len(dead)-1], r.UUID, nvidia.Path(device), gpu.want))
			later = append(later, gpu)
		}
	}
	if len(later) > 0 {
		wait := n.startRestoring(later)
		e.Background = func() {
			ctx, stop := n.limits.full.start()
			defer stop()
			wait(ctx)
		}
	}
	e.Failures = append(e.Failures, n.startRestoring(now)(ctx)...)
	e.Drain = n.settings.Drain && len(e.Failures) > 0

	// A GPU that stays too loose fails no job, so these failures never drain the node.
	_ = os.Remove(n.dues.keepPath(job)) // most jobs have none
	if len(n.dues.kept()) == 0 {
		e.Failures = append(e.Failures, n.startRestoring(n.selectDue(anyGPU))(ctx)...)
	}
	return e
}

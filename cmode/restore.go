package cmode

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"gpu_cmode/internal/fence"
	"gpu_cmode/internal/rundir"
	"gpu_cmode/internal/timed"
)

// selected is a GPU that Release, Mend, the repair before a step or Reset wants put back.
type selected struct {
	device int
	want   Mode // when it was selected; only for messages
	ifFree bool // leave it to the process that has its lock
	// resetUUID, from Reset, gives it the site's default even if no claim has ended.
	resetUUID string
}

func (n *Node) selectGPU(device int, r *record) selected {
	live, _ := n.split(r)
	return selected{device: device, want: r.wanted(live)}
}

// restore is the one way back, and the function behind promise 3.
func (n *Node) restore(gpu selected) error {
	var r *record
	unlock, err := n.lock(gpu)
	if errors.Is(err, rundir.ErrBusy) {
		return nil
	}
	if err == nil {
		defer unlock()
		r, err = n.load(gpu.device)
	}

	if known, ok := n.memory.endingGPUs()[gpu.device]; ok && !r.mentions(known.ours.Folder) {
		r = known.merge(r)
		r.noFile = err != nil
		n.recordAgain(gpu.device, r, known.ours)
	} else if gpu.resetUUID != "" && errors.Is(err, unix.ENOSPC) {
		r = nil // with no room for its lock, nobody has claimed the GPU
	} else if err != nil {
		return err
	}

	if gpu.resetUUID != "" {
		r = cmp.Or(r, &record{UUID: gpu.resetUUID})
		if r.Restore = cmp.Or(n.settings.Default, r.Restore); r.Restore == "" {
			return nil
		}
	} else if _, dead := n.split(r); len(dead) == 0 {
		return nil // another process has been here first
	}
	return n.settle(gpu.device, r, "reset")
}

func (n *Node) lock(gpu selected) (unlock func(), err error) {
	if err := n.dir.Create(); err != nil {
		return nil, err
	}
	if gpu.ifFree {
		return rundir.TryLock(n.recordPath(gpu.device))
	}
	return rundir.Lock(n.recordPath(gpu.device))
}

// recordAgain leaves what a later worker needs if this restore fails: the record, and an unlocked folder.
func (n *Node) recordAgain(device int, r *record, ours claim) {
	n.log(fmt.Sprintf("end of %s: %s has no record of its claim on %s: restoring from memory", ours, n.dir, fence.Path(device)))
	if !r.noFile {
		_ = os.Mkdir(n.dir.Step(ours.Folder), 0o700) // it may still be there
		_ = n.store(device, r)                       // a restore needs no room in /run
	}
}

// startRestoring works on all the GPUs at once, so that one that hangs holds up no other.
func (n *Node) startRestoring(gpus []selected) (wait func(context.Context) []error) {
	calls := make([]*timed.Call[any], len(gpus))
	for i, gpu := range gpus {
		calls[i] = timed.Start(func() (any, error) { return nil, n.restore(gpu) })
	}
	return func(ctx context.Context) (failures []error) {
		for i, gpu := range gpus {
			if _, err := calls[i].Wait(ctx); err != nil {
				failures = append(failures, fmt.Errorf("cannot restore %s to %s: %w", fence.Path(gpu.device), gpu.want, err))
			}
		}
		n.sweep()
		return failures
	}
}

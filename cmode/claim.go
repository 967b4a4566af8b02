package cmode

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"gpu_cmode/internal/timed"
)

// claiming is the work on one group's GPUs.
type claiming struct {
	*launching
	*group
	overlaps bool // another group has some of them
	hold     func() (folder string, err error)
	subject  atomic.Value // the GPU being worked on, for the error
}

// claimed is what a group has got.
type claimed struct {
	mode  Mode
	owner string
}

// claimAll works on all groups at once, so that a GPU's fault fails only the tasks that have it.
func (l *launching) claimAll(ctx context.Context, groups []*group, sharedBy string) {
	hold := sync.OnceValues(l.holdFolder)
	work, calls := make([]*claiming, len(groups)), make([]*timed.Call[claimed], len(groups))
	for i, g := range groups {
		c := &claiming{launching: l, group: g, hold: hold}
		c.overlaps = slices.ContainsFunc(groups, func(other *group) bool {
			return other != g && slices.ContainsFunc(other.whole, func(device int) bool { return slices.Contains(g.whole, device) })
		})
		c.subject.Store(theGPUs)
		work[i], calls[i] = c, timed.Start(func() (claimed, error) { return c.run(sharedBy) })
	}
	for i, g := range groups {
		got, err := calls[i].Wait(ctx)
		g.owner = got.owner
		for _, t := range g.tasks {
			if err != nil {
				l.fail(t, work[i].subject.Load().(string), err)
				continue
			}
			t.InForce, t.Got, t.Paths = len(g.whole) > 0, Request{Mode: got.mode, MPS: l.Request.MPS}, paths(g.whole)
			if len(g.mig) > 0 && !l.Request.Weak {
				t.Warning = fmt.Sprintf("mode %s is not set on %s: a MIG instance has no compute mode", l.Request, strings.Join(paths(g.mig), ", "))
			}
		}
	}
}

func (l *launching) holdFolder() (string, error) {
	if l.Keep == nil {
		return l.Folder, nil
	}
	folder, err := l.Begin(l.Step)
	if err != nil {
		return "", err
	}
	return folder, l.state.hold(folder, l.Keep)
}

func (c *claiming) run(sharedBy string) (claimed, error) {
	switch {
	case c.Request.MPS && len(c.mig) > 0:
		c.subject.Store(devicePath(c.mig[0]))
		return claimed{}, errors.New("MIG is on, and the daemon is for whole GPUs")
	case c.Request.MPS && sharedBy != "":
		return claimed{}, fmt.Errorf("other jobs may share it (%s is set), and the daemon is for whole GPUs", sharedBy)
	case sharedBy != "" || len(c.whole) == 0:
		return claimed{mode: c.Request.Mode}, c.verifyUnchanged(sharedBy)
	}
	ours := claim{Step: c.Step, Mode: c.Request.Mode, Weak: c.Request.Weak, MPS: c.Request.MPS}
	var err error
	if ours.Folder, err = c.hold(); err != nil {
		return claimed{}, err
	}

	// Lock and examine every GPU before changing any, so that a refusal changes nothing.
	records, got := map[int]*record{}, claimed{mode: ours.Mode}
	for _, device := range c.whole {
		c.subject.Store(devicePath(device))
		unlock, err := c.state.lock(device, unix.LOCK_EX)
		if err != nil {
			return claimed{}, err
		}
		defer unlock()
		if records[device], got.owner, err = c.prepare(device, ours); err != nil {
			return claimed{}, err
		}
	}
	if ours.MPS && got.owner == "" && c.overlaps {
		return claimed{}, errors.New("the tasks' sets of GPUs overlap but differ, and a GPU can have only one daemon: bind the tasks to the same GPUs, or to separate ones")
	}
	for _, device := range c.whole {
		c.subject.Store(devicePath(device))
		r := records[device]
		if !c.memory.add(c.state, device, r, ours) {
			return claimed{}, errors.New("the step has ended")
		}
		// Record the claim first. If we die between the write and the change, the next
		// worker finds a claim on an unchanged GPU, which is harmless; the other order
		// loses the change.
		r.Confirmed, r.Failure = "", ""
		if err := c.state.write(c.state.recordPath(device), r); err != nil {
			return claimed{}, err
		}
		if err := c.settle(device, r, ours.String()); err != nil {
			return claimed{}, err
		}
		if ours.Weak && r.Confirmed != ours.Mode {
			got.mode = r.Confirmed
		}
	}
	if ours.MPS && got.owner == "" {
		got.owner = ours.Folder
	}
	return got, nil
}

// prepare returns a locked GPU's record with our claim added, and the folder of the outer
// step whose daemon we are to use.
func (c *claiming) prepare(device int, ours claim) (r *record, owner string, err error) {
	if r, err = c.state.load(device); err != nil {
		return nil, "", err
	}
	gpu, _ := c.gpus.find(device)
	if r == nil {
		found, err := c.driver.Mode(gpu.UUID)
		if err != nil {
			return nil, "", err
		}
		r = &record{Version: recordVersion, UUID: gpu.UUID, Restore: cmp.Or(c.settings.Default, found)}
	}
	if c.unfenced {
		r.Index = &gpu.index
	}
	live, dead := c.state.split(r)
	live = slices.DeleteFunc(live, func(other claim) bool { return other.Folder == ours.Folder })
	for _, other := range live {
		if ours.MPS && other.MPS && !other.Guest && other.Job == ours.Job && other.depth() < ours.depth() {
			ours.Guest, owner = true, other.Folder
		}
	}
	for _, other := range live {
		if err := ours.conflict(other); err != nil {
			return nil, "", err
		}
	}
	for _, other := range dead {
		if err := c.stopDaemons(other.Folder); err != nil {
			return nil, "", err
		}
	}
	// Our own claim now keeps the record in sight, so the dead ones can go.
	r.Claims = append(slices.Clip(live), ours)
	return r, owner, nil
}

// conflict returns why c cannot stand beside a live claim on the same GPU, or nil.
func (c claim) conflict(other claim) error {
	nested := other.Job == c.Job && other.depth() != c.depth()
	switch {
	case c.Weak || other.Weak:
	case c.Guest && other.Job == c.Job:
	case c.MPS && other.MPS:
		return fmt.Errorf("the MPS daemon of %s serves it: ask for mps on sbatch, or start the processes in one step", other)
	case other.MPS && c.ID != externStep:
		return fmt.Errorf("the MPS daemon of %s serves it: ask for mps, or use other GPUs", other)
	case !nested && other.request() != c.request():
		return fmt.Errorf("%s holds it in mode %s: wait for that step, or ask for the same mode", other, other.request())
	}
	return nil
}

// verifyUnchanged handles GPUs that other jobs may share. They must be in the mode already.
func (c *claiming) verifyUnchanged(sharedBy string) error {
	for _, device := range c.whole {
		c.subject.Store(devicePath(device))
		gpu, _ := c.gpus.find(device)
		mode, err := c.driver.Mode(gpu.UUID)
		if err != nil {
			return err
		}
		if mode != c.Request.Mode {
			return fmt.Errorf("other jobs may share it (%s is set), so it stays %s: ask for a whole GPU", sharedBy, mode)
		}
	}
	return nil
}

package cmode

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

// Outcome is the result of a claim that lets the task run.
type Outcome struct {
	InForce bool   // the task has a GPU in the mode
	Warning string // for the user, if some GPU of the task has no mode
}

// claiming is one call of Claim.
type claiming struct {
	*Node
	claim
	listing func() (listing, error)
	subject atomic.Value // the GPU being worked on, for the error
}

func (c *claiming) at(subject string) { c.subject.Store(subject) }

// Claim puts the calling task's GPUs into a mode for as long as its step lives. The task
// must already be in its cgroup. After an error, Release puts back what had changed.
func (n *Node) Claim(step Step, grant Grant, mode Mode) (Outcome, error) {
	c := &claiming{Node: n, claim: claim{step, mode}}
	c.listing = sync.OnceValues(func() (listing, error) { return list(n.driver) })
	c.at("the GPUs")
	outcome, err := start(n.settings.Timeout, func() (Outcome, error) { return c.run(grant) }).wait()
	if errors.Is(err, errMIG) {
		return Outcome{Warning: fmt.Sprintf("mode %s is not set: %v", mode, err)}, nil
	}
	if err != nil {
		return Outcome{}, fmt.Errorf("cannot set %s to %s: %w", c.subject.Load(), mode, err)
	}
	return outcome, nil
}

func (c *claiming) run(grant Grant) (Outcome, error) {
	if err := c.state.check(); err != nil {
		return Outcome{}, err
	}
	if !isStepFolder(c.Folder) || !c.state.alive(c.Folder) {
		return Outcome{}, errors.New("the step holds no lock under " + c.state.dir + ": slurmd's log says why")
	}
	chosen, err := c.choose(grant)
	if err != nil {
		return Outcome{}, err
	}
	if grant.shared != "" {
		return c.accept(chosen, grant.shared)
	}

	// Lock and examine every GPU before changing any, so that a refusal changes nothing.
	records := map[int]*record{}
	var mig []int
	for _, device := range chosen.devices {
		c.at(devicePath(device))
		unlock, err := c.state.lock(device, unix.LOCK_EX)
		if err != nil {
			return Outcome{}, err
		}
		defer unlock()
		if records[device], err = c.prepare(device, chosen); err != nil {
			return Outcome{}, err
		}
		if records[device] == nil {
			mig = append(mig, device)
		}
	}
	for _, device := range chosen.devices {
		if r := records[device]; r != nil {
			c.at(devicePath(device))
			if err := c.settle(device, r, c.String()); err != nil {
				return Outcome{}, err
			}
		}
	}
	return c.outcome(chosen, mig), nil
}

// prepare returns a locked GPU's record with our claim added, or nil for a MIG GPU.
func (c *claiming) prepare(device int, chosen selection) (*record, error) {
	r, err := c.state.load(device)
	if err != nil {
		return nil, err
	}
	if r == nil {
		gpu, err := c.identify(device, chosen)
		if err != nil || gpu.MIG {
			return nil, err
		}
		found, err := c.driver.Mode(gpu.UUID)
		if err != nil {
			return nil, err
		}
		r = &record{Version: recordVersion, UUID: gpu.UUID, Restore: cmp.Or(c.settings.Default, found), Confirmed: found}
	}
	live, dead := c.state.split(r)
	for _, other := range live {
		if other.Mode != c.Mode && (other.Job != c.Job || other.depth() == c.depth()) {
			return nil, fmt.Errorf("%s holds it in mode %s: wait for that step, or ask for the same mode", other, other.Mode)
		}
	}
	if len(dead) > 0 && len(live) == 0 {
		r.Confirmed = "" // nobody has vouched for this GPU since its last step died
	}
	// Our own claim now keeps the record in sight, so the dead ones can go.
	r.Claims = live
	if !slices.ContainsFunc(live, func(other claim) bool { return other.Folder == c.Folder }) {
		r.Claims = append(r.Claims, c.claim)
	}
	return r, nil
}

func (c *claiming) identify(device int, chosen selection) (GPU, error) {
	gpus, err := c.listing()
	if err != nil {
		return GPU{}, err
	}
	if chosen.unfenced && gpus.anyMIG() {
		return GPU{}, errMIG
	}
	return gpus.find(device)
}

// accept handles GPUs that other jobs may share. They never change.
func (c *claiming) accept(chosen selection, marker string) (Outcome, error) {
	var mig []int
	for _, device := range chosen.devices {
		c.at(devicePath(device))
		gpu, err := c.identify(device, chosen)
		if err != nil {
			return Outcome{}, err
		}
		if gpu.MIG {
			mig = append(mig, device)
			continue
		}
		mode, err := c.driver.Mode(gpu.UUID)
		if err != nil {
			return Outcome{}, err
		}
		if mode != c.Mode {
			return Outcome{}, fmt.Errorf("other jobs may share it (%s is set), so it stays %s: ask for a whole GPU", marker, mode)
		}
	}
	return c.outcome(chosen, mig), nil
}

func (c *claiming) outcome(chosen selection, mig []int) Outcome {
	outcome := Outcome{InForce: len(mig) < len(chosen.devices)}
	if len(mig) > 0 {
		outcome.Warning = fmt.Sprintf("mode %s is not set on %s: a MIG instance has no compute mode", c.Mode, strings.Join(paths(mig), ", "))
	}
	return outcome
}

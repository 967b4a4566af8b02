package cmode

import (
	"fmt"
	"os"
	"slices"
	"time"

	"gpu_cmode/internal/rundir"
)

// steps knows which steps are live.
type steps struct {
	dir    rundir.Dir
	memory memory
}

// prefix starts the name of each directory that the step has had.
func (s Step) prefix() string { return fmt.Sprintf("%d.%s.", s.Job, s.Name()) }

// begin makes the step's directory, and leaves its lock with slurmstepd.
func (s *steps) begin(step Step, tasks Tasks) (name string, err error) {
	if err := s.dir.Create(); err != nil {
		return "", err
	}
	name = fmt.Sprintf("%s%x", step.prefix(), time.Now().UnixNano())
	return name, s.dir.CreateStep(name, tasks.PassLock)
}

// isLive reports whether a step's claims count. A step that this process is releasing is live
// for all others until that is done, so they never take an ordinary release for something to repair.
func (s *steps) isLive(folder string) bool {
	if s.memory.isEnding(folder) {
		return false
	}
	if open := s.memory.openFolder(folder); open != nil {
		return rundir.IsLocked(open)
	}
	return s.dir.IsLive(folder)
}

// split sorts a record's claims into the live and the dead. The record may be nil.
func (s *steps) split(r *record) (live, dead []claim) {
	if r == nil {
		return nil, nil
	}
	for _, c := range r.Claims {
		if s.isLive(c.Folder) {
			live = append(live, c)
		} else {
			dead = append(dead, c)
		}
	}
	return live, dead
}

// ended returns the directories of the steps that have ended.
func (s *steps) ended() []string { return slices.DeleteFunc(s.dir.Steps(), s.isLive) }

// sweep removes the directories of ended steps that have left no claim and no daemon. So if a hook finds the
// directory of an ended step, it knows without a worker that there is something to repair.
func (n *Node) sweep() {
	ended := n.steps.ended()
	devices, err := n.records.devices()
	if err != nil {
		return
	}
	for _, device := range devices {
		r, err := n.records.load(device)
		if err != nil {
			return // it could mention any of them
		}
		ended = slices.DeleteFunc(ended, r.mentions)
	}
	for _, folder := range ended {
		if !n.daemons.HasRecords(folder) {
			_ = os.RemoveAll(n.dir.Step(folder)) // the next sweep tries again
		}
	}
}

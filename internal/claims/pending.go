package claims

import (
	"fmt"
	"os"

	"gpu_cmode/internal/rundir"
)

// gpu-cmode reset makes no GPU stricter under a running job. It leaves "dueN" for each GPU whose reset
// is pending, and "keepID" for each job that keeps its modes. spank/state.c looks for the same names.

// pendingReset is the content of "dueN". It has no mode: the GPU gets the default of the moment when the reset is made.
type pendingReset struct {
	Version int `json:"version"`
	Index   int `json:"index"` // the driver's, outside any device cgroup
}

// Valid implements rundir.Content.
func (*pendingReset) Valid() bool { return true }

func (s *Store) pendingPath(device int) string { return s.Dir.File(fmt.Sprint("due", device)) }

func (s *Store) keepPath(job uint32) string { return s.Dir.File(fmt.Sprint("keep", job)) }

// SetPending writes the jobs' files first. In the other order, a step of one of those jobs could make the reset.
func (s *Store) SetPending(device, index int, running []uint32) error {
	for _, job := range running {
		if err := s.KeepModes(job); err != nil {
			return err
		}
	}
	return rundir.Write(s.pendingPath(device), &pendingReset{rundir.Version, index})
}

// ClearPending says that a locked GPU's reset has been made.
func (s *Store) ClearPending(device int) error { return rundir.Remove(s.pendingPath(device)) }

// Pending returns the index of a GPU whose reset is pending, or else nil. A file that cannot be
// read does not count, and the next reset writes it again.
func (s *Store) Pending(device int) (index *int) {
	var reset pendingReset
	if found, _ := rundir.Read(s.pendingPath(device), &reset); !found {
		return nil
	}
	return &reset.Index
}

// PendingDevices returns the devices whose reset is pending.
func (s *Store) PendingDevices() []int { return s.numbered("due") }

// KeepModes keeps a job from making any pending reset.
func (s *Store) KeepModes(job uint32) error { return os.WriteFile(s.keepPath(job), nil, 0o600) }

// KeepsModes reports whether KeepModes has named a job.
func (s *Store) KeepsModes(job uint32) bool { return exists(s.keepPath(job)) }

// StopKeeping undoes KeepModes, and reports whether this was the last job to keep its modes.
func (s *Store) StopKeeping(job uint32) (wasLast bool) {
	return os.Remove(s.keepPath(job)) == nil && len(s.numbered("keep")) == 0
}

// ForgetKeepers is for when no reset is pending any more. A job's file is still there if the job's epilog never ran.
func (s *Store) ForgetKeepers() {
	for _, job := range s.numbered("keep") {
		_ = os.Remove(s.keepPath(uint32(job))) // its epilog may have come first
	}
}

func (s *Store) numbered(prefix string) []int {
	if s.Dir.Check() != nil {
		return nil
	}
	numbers, _ := rundir.Numbered(string(s.Dir), prefix)
	return numbers
}

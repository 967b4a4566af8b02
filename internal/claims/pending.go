package claims

import (
	"fmt"
	"os"

	"gpu_cmode/internal/rundir"
)

// gpu-cmode reset makes no GPU stricter under a running job. It leaves a file "dueN" for each GPU whose reset is
// pending, and a file "keepID" for each job that was running. spank/rundir.c looks for the same names.

// pendingReset is the content of "dueN". It has no mode: the GPU gets the default of the moment when the reset is made.
type pendingReset struct {
	Version int `json:"version"`
	Index   int `json:"index"` // the driver's, outside any device cgroup
}

// Valid implements rundir.Content.
func (*pendingReset) Valid() bool { return true }

func (s *Store) pendingPath(device int) string { return s.Dir.File(fmt.Sprint("due", device)) }

func (s *Store) jobAtResetPath(job uint32) string { return s.Dir.File(fmt.Sprint("keep", job)) }

// SetPending writes the jobs' files first. In the other order, a step of one of those jobs could make the reset.
func (s *Store) SetPending(device, index int, running []uint32) error {
	for _, job := range running {
		if err := s.MarkRunningAtReset(job); err != nil {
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

// MarkRunningAtReset notes that a job was running at a reset. None of its steps then makes a pending reset.
func (s *Store) MarkRunningAtReset(job uint32) error {
	return os.WriteFile(s.jobAtResetPath(job), nil, 0o600)
}

// WasRunningAtReset reports whether MarkRunningAtReset has named a job.
func (s *Store) WasRunningAtReset(job uint32) bool { return exists(s.jobAtResetPath(job)) }

// UnmarkRunningAtReset is for a job's epilog. It reports whether this was the last job from before the reset.
func (s *Store) UnmarkRunningAtReset(job uint32) (wasLast bool) {
	return os.Remove(s.jobAtResetPath(job)) == nil && len(s.numbered("keep")) == 0
}

// ForgetJobsAtReset is for when no reset is pending any more. It also removes the file of a job whose epilog never ran.
func (s *Store) ForgetJobsAtReset() {
	for _, job := range s.numbered("keep") {
		_ = os.Remove(s.jobAtResetPath(uint32(job))) // its epilog may have come first
	}
}

func (s *Store) numbered(prefix string) []int {
	if s.Dir.Check() != nil {
		return nil
	}
	numbers, _ := rundir.Numbered(string(s.Dir), prefix)
	return numbers
}

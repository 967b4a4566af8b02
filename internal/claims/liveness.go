package claims

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"time"
)

// A step that has claims has a directory. Its claims are live while its slurmstepd keeps that directory locked.

// BeginStep makes the step's directory, locks it, and calls pass with the lock.
func (s *Store) BeginStep(step Step, pass func(lock *os.File) error) (dir string, err error) {
	if err := s.Dir.Create(); err != nil {
		return "", err
	}
	dir = fmt.Sprintf("%s%x", step.dirPrefix(), time.Now().UnixNano())
	return dir, s.Dir.CreateStep(dir, pass)
}

// EndStep makes a step's claims dead for this process. For all other processes they stay live until
// the release is over, so that none takes an ordinary release for something to repair.
func (s *Store) EndStep(step Step) { s.ending.Store(&step) }

// IsEnding reports whether a directory is that of the step which EndStep has named.
func (s *Store) IsEnding(dir string) bool {
	step := s.ending.Load()
	return step != nil && strings.HasPrefix(dir, step.dirPrefix())
}

// IsLive reports whether the step with this directory still runs.
func (s *Store) IsLive(dir string) bool { return !s.IsEnding(dir) && s.Dir.IsLive(dir) }

// Split sorts a record's claims into the live and the dead.
func (s *Store) Split(r Record) (live, dead []Claim) {
	for _, c := range r.Claims {
		if s.IsLive(c.Dir) {
			live = append(live, c)
		} else {
			dead = append(dead, c)
		}
	}
	return live, dead
}

// EndedSteps returns the directories of the steps that have ended.
func (s *Store) EndedSteps() []string { return slices.DeleteFunc(s.Dir.Steps(), s.IsLive) }

// Sweep removes the directories of ended steps that have left no claim, unless they are still needed. So
// if a hook finds the directory of an ended step, it knows without a worker that there is something to repair.
func (s *Store) Sweep(isNeeded func(dir string) bool) {
	ended := s.EndedSteps()
	devices, err := s.Recorded()
	if err != nil || len(ended) == 0 {
		return
	}
	for _, device := range devices {
		r, err := s.Load(device)
		if err != nil {
			return // it could have a claim of any of them
		}
		for _, c := range r.Claims {
			ended = slices.DeleteFunc(ended, func(dir string) bool { return dir == c.Dir })
		}
	}
	for _, dir := range slices.DeleteFunc(ended, isNeeded) {
		_ = os.RemoveAll(s.Dir.Step(dir)) // the next sweep tries again
	}
}

// LeaveBehind marks what a job's epilog could not restore. Those GPUs now go to other jobs.
// A requeued job keeps its number, but its next run must not take these claims for its own.
func (s *Store) LeaveBehind(job uint32) {
	for _, dir := range slices.DeleteFunc(s.Dir.StepsOf(job), s.IsLive) {
		_ = os.WriteFile(s.leftPath(dir), nil, 0o600) // a restore must not depend on room in /run
	}
}

// IsLeftBehind reports whether the epilog of a claim's job has already run, and could not restore the GPU.
func (s *Store) IsLeftBehind(c Claim) bool { return exists(s.leftPath(c.Dir)) }

func (s *Store) leftPath(dir string) string { return s.Dir.Step(dir) + "/left" }

func exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

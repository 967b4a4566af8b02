// Package claims keeps a node's state under /run/gpu_cmode. A claim says that a step holds a GPU in some
// mode, and each GPU's record lists its claims. The package also keeps which steps are running, the prologs'
// notes, and pending resets. It knows nothing of the driver.
package claims

import (
	"fmt"
	"sync"
	"sync/atomic"

	"gpu_cmode/internal/rundir"
)

// Store is that state, as one process sees it.
type Store struct {
	Dir rundir.Dir
	// BeforeSave is for tests. It runs before each change of a record, and its error prevents the change.
	BeforeSave func(device int) error

	ending  atomic.Pointer[Step] // the step that this process is releasing
	waiting sync.Map             // the devices for whose lock this process waits
}

// RecordPath returns the file of a GPU's record.
func (s *Store) RecordPath(device int) string { return s.Dir.File(fmt.Sprint("gpu", device)) }

// Recorded returns the devices that have a record.
func (s *Store) Recorded() ([]int, error) {
	if err := s.Dir.Check(); err != nil {
		return nil, err
	}
	return rundir.Numbered(string(s.Dir), "gpu")
}

// Load returns a GPU's record. It needs no lock to see a whole one.
func (s *Store) Load(device int) (r Record, err error) {
	if _, err := rundir.Read(s.RecordPath(device), &r); err != nil {
		return Record{}, fmt.Errorf("%w; once no job uses the GPU, remove the file and run gpu-cmode reset", err)
	}
	if len(r.Claims) == 0 {
		r.Restore = "" // the record is there only for its Failure
	}
	return r, nil
}

// Save makes the file agree with the record of a locked GPU.
func (s *Store) Save(device int, r Record) error {
	if s.BeforeSave != nil {
		if err := s.BeforeSave(device); err != nil {
			return err
		}
	}
	if len(r.Claims) == 0 && r.Failure == "" {
		return rundir.Remove(s.RecordPath(device))
	}
	r.Version = rundir.Version
	return rundir.Write(s.RecordPath(device), &r)
}

// Lock waits for a GPU's lock. Whoever takes several must take them in device order.
func (s *Store) Lock(device int) (unlock func(), err error) {
	if err := s.Dir.Create(); err != nil {
		return nil, err
	}
	return s.lock(device, rundir.Lock)
}

// LockToRead is Lock for a process that must leave no file behind.
func (s *Store) LockToRead(device int) (unlock func(), err error) {
	return s.lock(device, rundir.LockIfUsed)
}

func (s *Store) lock(device int, lock func(path string) (func(), error)) (unlock func(), err error) {
	s.waiting.Store(device, true)
	defer s.waiting.Delete(device)
	return lock(s.RecordPath(device))
}

// WaitsForLock reports whether this process is waiting for a GPU's lock just now.
func (s *Store) WaitsForLock(device int) bool {
	_, waits := s.waiting.Load(device)
	return waits
}

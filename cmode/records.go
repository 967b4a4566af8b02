package cmode

import (
	"errors"
	"fmt"
	"sync"

	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/rundir"
)

// records reads, writes and locks the GPUs' records.
type records struct {
	dir     rundir.Dir
	waiting sync.Map // the paths of the GPUs for whose lock we wait

	// Tests replace these, to stop a process at each change of a file.
	write  func(path string, content rundir.Content) error
	remove func(path string) error
}

func (rs *records) path(device int) string { return rs.dir.File(fmt.Sprint("gpu", device)) }

// devices returns the GPUs that have a record.
func (rs *records) devices() ([]int, error) {
	if err := rs.dir.Check(); err != nil {
		return nil, err
	}
	return rundir.Numbered(string(rs.dir), "gpu")
}

// load returns a GPU's record, or nil if it has none. It needs no lock to see a whole one.
func (rs *records) load(device int) (*record, error) {
	var r record
	found, err := rundir.Read(rs.path(device), &r)
	if err != nil {
		return nil, fmt.Errorf("%w; once no job uses the GPU, remove the file and run gpu-cmode reset", err)
	}
	if !found {
		return nil, nil
	}
	return &r, nil
}

// store makes the file agree with the record. One with no claims has no file.
func (rs *records) store(device int, r *record) error {
	switch {
	case r.noFile:
		return nil
	case len(r.Claims) == 0:
		return rs.remove(rs.path(device))
	}
	return rs.write(rs.path(device), r)
}

// lock takes a GPU's lock with rundir.Lock, TryLock or LockIfUsed. Meanwhile it notes the wait for blame.
func (rs *records) lock(device int, lock func(path string) (func(), error)) (unlock func(), err error) {
	rs.waiting.Store(nvidia.Path(device), true)
	defer rs.waiting.Delete(nvidia.Path(device))
	return lock(rs.path(device))
}

// blame corrects a timeout's error. If we were still waiting for the GPU's lock, the driver is not the cause.
func (rs *records) blame(path string, err error) error {
	var late lateError
	if _, waits := rs.waiting.Load(path); waits && errors.As(err, &late) {
		return lockedError{late}
	}
	return err
}

// isBusy reports whether a process has the GPU's lock. It will settle the GPU, or is stuck.
func (rs *records) isBusy(device int) bool {
	unlock, err := rundir.TryLock(rs.path(device))
	if err == nil {
		unlock()
	}
	return err != nil
}

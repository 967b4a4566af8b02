package rundir

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// This file is for the command gpu-cmode. None of it runs for a job.

// CheckRoom returns an error if no claim could be written.
func (d Dir) CheckRoom() error {
	var info unix.Statfs_t
	parent := d.File("..")
	if unix.Statfs(parent, &info) == nil && (info.Blocks > 0 && info.Bfree == 0 || info.Files > 0 && info.Ffree == 0) {
		return fmt.Errorf("%s is full, so no job can get a mode: make room", parent)
	}
	return nil
}

// LockIfUsed is Lock for a reader. It makes no file, since a lock without one has never had a holder.
func LockIfUsed(path string) (unlock func(), err error) {
	if _, err := os.Lstat(path + ".lock"); err != nil {
		return func() {}, nil //nolint:nilerr // whoever cannot see the lock cannot read the file either
	}
	return Lock(path)
}

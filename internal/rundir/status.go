package rundir

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// This file is for the command gpu-cmode. None of it runs for a job.

// CheckRoom returns an error if there is no room for a job that has so many GPUs.
func (d Dir) CheckRoom(gpus int) error {
	var info unix.Statfs_t
	parent := d.File("..")
	if err := unix.Statfs(parent, &info); err == nil && !hasRoom(info, gpus) {
		return fmt.Errorf("%s is full or nearly so, and a job may not get its mode: make room", parent)
	}
	return nil
}

// hasRoom counts a block for each GPU's record, one for the new copy of a record, and one for the
// job's note. The locks and the directories need only inodes. A total of 0 means that there is no limit.
func hasRoom(info unix.Statfs_t, gpus int) bool {
	const directories = 4 // ours, "steps", and those of two steps
	blocks := uint64(gpus + 2)
	inodes := blocks + uint64(gpus) + directories
	return (info.Blocks == 0 || info.Bfree >= blocks) && (info.Files == 0 || info.Ffree >= inodes)
}

// LockIfUsed is Lock for a reader. It makes no file, since a lock without one has never had a holder.
func LockIfUsed(path string) (unlock func(), err error) {
	if _, err := os.Lstat(path + ".lock"); err != nil {
		return func() {}, nil //nolint:nilerr // whoever cannot see the lock cannot read the file either
	}
	return Lock(path)
}

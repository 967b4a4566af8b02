package mps

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"runtime"

	"golang.org/x/sys/unix"

	"gpu_cmode/internal/crash"
)

// removeDirectory empties the user's two directories with the user's rights, and removes the rest as root.
func (d Daemon) removeDirectory(dir *directory) error {
	if dir == nil {
		return nil // it is gone, or its user has renamed it
	}
	nameErr := d.removeName(dir.shm)
	done := make(chan error)
	crash.Go(func() { done <- d.emptyAsUser(dir.fd(), pipesName, logsName) })
	emptyErr := <-done
	first := cmp.Or(nameErr, emptyErr)
	remove := func(parent int, name string, flags int) {
		err := unix.Unlinkat(parent, name, flags)
		first = cmp.Or(first, ignoreMissing(err))
	}
	remove(dir.fd(), pipesName, unix.AT_REMOVEDIR)
	remove(dir.fd(), logsName, unix.AT_REMOVEDIR)
	remove(dir.fd(), outputName, 0)
	// A user may have put another directory at this name, but could then remove that one too.
	remove(dir.shm, dir.name, unix.AT_REMOVEDIR)
	return first
}

// emptyAsUser needs a goroutine of its own, whose thread ends with it.
func (d Daemon) emptyAsUser(parent int, names ...string) (first error) {
	runtime.LockOSThread()
	if _, _, errno := unix.RawSyscall(unix.SYS_SETGROUPS, 0, 0, 0); errno != 0 {
		return errno
	}
	// These calls report no failure. Given -1, they change nothing and return the id that is in force.
	_ = unix.Setfsgid(int(d.GID))
	_ = unix.Setfsuid(int(d.UID))
	gid, _ := unix.SetfsgidRetGid(-1)
	uid, _ := unix.SetfsuidRetUid(-1)
	if uint32(uid) != d.UID || uint32(gid) != d.GID {
		return fmt.Errorf("cannot act as uid %d and gid %d", d.UID, d.GID)
	}
	for _, name := range names {
		err := empty(parent, name)
		first = cmp.Or(first, ignoreMissing(err))
	}
	return first
}

// empty removes all that is in a directory. It goes by descriptors, since a user can nest directories
// beyond the longest path. os.RemoveAll does too, but stops at a directory that it may not write.
func empty(parent int, name string) error {
	// If this chmod fails and was needed, the open below reports it.
	_ = unix.Fchmodat(parent, name, 0o700, 0)
	fd, err := unix.Openat(parent, name, unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	dir := os.NewFile(uintptr(fd), "a directory in it")
	defer func() { _ = dir.Close() }()
	entries, first := dir.Readdirnames(0)
	for _, entry := range entries {
		err := unix.Unlinkat(fd, entry, 0)
		if errors.Is(err, unix.EISDIR) {
			err = empty(fd, entry)
			if err == nil {
				err = unix.Unlinkat(fd, entry, unix.AT_REMOVEDIR)
			}
		}
		first = cmp.Or(first, ignoreMissing(err))
	}
	return first
}

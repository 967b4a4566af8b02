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

// removeFolder empties the user's two folders with the user's rights, and removes the rest as root.
func (d Daemon) removeFolder(root string) error {
	top, err := d.openFolder(root)
	if err != nil {
		return nil //nolint:nilerr // it is gone, or something of a user's has its name
	}
	defer func() { _ = top.Close() }()
	path := fmt.Sprint("/proc/self/fd/", top.Fd())
	err = d.removeName(path + "/..")
	done := make(chan error)
	crash.Go(func() { done <- d.emptyAsUser(int(top.Fd()), "pipes", "logs") })
	err = cmp.Or(err, <-done)
	for _, name := range []string{path + "/pipes", path + "/logs", path + "/output", root + d.Folder} {
		err = cmp.Or(err, ignoreMissing(os.Remove(name)))
	}
	return err
}

// emptyAsUser needs a goroutine of its own, whose thread ends with it.
func (d Daemon) emptyAsUser(parent int, names ...string) (first error) {
	runtime.LockOSThread()
	if _, _, errno := unix.RawSyscall(unix.SYS_SETGROUPS, 0, 0, 0); errno != 0 {
		return errno
	}
	if err := cmp.Or(unix.Setfsgid(int(d.GID)), unix.Setfsuid(int(d.UID))); err != nil {
		return err
	}
	for _, name := range names {
		first = cmp.Or(first, ignoreMissing(empty(parent, name)))
	}
	return first
}

// empty removes all that is in a folder. It goes by descriptors, since a user can nest folders
// beyond the longest path. os.RemoveAll does too, but stops at a folder that it may not write.
func empty(parent int, name string) error {
	_ = unix.Fchmodat(parent, name, 0o700, 0) // if that was needed, what follows fails
	fd, err := unix.Openat(parent, name, unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	folder := os.NewFile(uintptr(fd), "a folder in it")
	defer func() { _ = folder.Close() }()
	entries, first := folder.Readdirnames(0)
	for _, entry := range entries {
		err := unix.Unlinkat(fd, entry, 0)
		if errors.Is(err, unix.EISDIR) {
			err = cmp.Or(empty(fd, entry), unix.Unlinkat(fd, entry, unix.AT_REMOVEDIR))
		}
		first = cmp.Or(first, ignoreMissing(err))
	}
	return first
}

// Package rundir keeps the files under /run/gpu_cmode: whether to trust them, their locks,
// how they are read and written, and which steps are live. docs/design.md describes the files.
package rundir

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// Dir is the directory's path.
type Dir string

// Under returns the directory of the host whose "/" is at root.
func Under(root string) Dir { return Dir(root + "/run/gpu_cmode") }

// File returns the path of a file in the directory.
func (d Dir) File(name string) string { return filepath.Join(string(d), name) }

// Check returns an error unless the directory is absent or root's alone. After it, nobody
// else can have put a link on any path below.
func (d Dir) Check() error {
	var dir, parent unix.Stat_t
	if err := unix.Lstat(string(d), &dir); errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return fmt.Errorf("%s: %w", d, err)
	}
	if err := unix.Stat(d.File(".."), &parent); err != nil {
		return fmt.Errorf("%s: %w", d.File(".."), err)
	}
	self := uint32(os.Geteuid())
	return d.checkFacts(facts{owner: dir.Uid, mode: dir.Mode, parentMode: parent.Mode, self: self})
}

// facts are what the verdict on the directory rests on.
type facts struct {
	owner, mode, parentMode uint32
	self                    uint32 // this process's user, who is trusted like root
}

func (d Dir) checkFacts(f facts) error {
	const advice = "once no job uses a GPU, remove it and run gpu-cmode reset"
	switch {
	case f.mode&unix.S_IFMT != unix.S_IFDIR:
		return fmt.Errorf("%s must be a directory, not a link or a file: %s", d, advice)
	case f.owner != 0 && f.owner != f.self:
		return fmt.Errorf("%s must be owned by root, but is owned by uid %d: %s", d, f.owner, advice)
	case f.mode&0o077 != 0:
		return fmt.Errorf("%s must have mode 0700, but has %04o: %s", d, f.mode&0o7777, advice)
	case f.parentMode&0o022 != 0 && f.parentMode&unix.S_ISVTX == 0:
		const format = "%s must be writable by root alone, but has mode %04o: chmod 755 it"
		return fmt.Errorf(format, d.File(".."), f.parentMode&0o7777)
	}
	return nil
}

// Create makes the directory if need be, and checks it.
func (d Dir) Create() error {
	if err := os.Mkdir(string(d), 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	if err := d.Check(); err != nil {
		return err
	}
	return os.MkdirAll(d.File("steps"), 0o700)
}

// ErrBusy is TryLock's answer while another process has the lock.
var ErrBusy error = unix.EWOULDBLOCK

// Lock waits for the lock that belongs to a file. The lock's own file is never removed:
// a second file of that name would be a second lock.
func Lock(path string) (unlock func(), err error) {
	return lock(path, func(fd int) error { return unix.Flock(fd, unix.LOCK_EX) })
}

// TryLock is Lock without the wait.
func TryLock(path string) (unlock func(), err error) {
	return lock(path, func(fd int) error { return unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB) })
}

// LockForJob is Lock with a separate lock for each job: one byte of the file.
func LockForJob(path string, job uint32) (unlock func(), err error) {
	return lock(path, func(fd int) error {
		jobsByte := unix.Flock_t{Type: unix.F_WRLCK, Start: int64(job), Len: 1}
		return unix.FcntlFlock(uintptr(fd), unix.F_OFD_SETLKW, &jobsByte)
	})
}

func lock(path string, take func(fd int) error) (unlock func(), err error) {
	path += ".lock"
	fd, err := unix.Open(path, unix.O_RDWR|unix.O_CREAT|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	unlock = func() { _ = unix.Close(fd) }
	err = take(fd)
	for errors.Is(err, unix.EINTR) {
		err = take(fd)
	}
	if err != nil {
		unlock()
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return unlock, nil
}

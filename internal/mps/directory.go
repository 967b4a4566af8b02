package mps

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"
)

// At some sites a job's /dev/shm belongs to its user, who can then rename our directory between any
// two system calls. So root opens the directory once, checks it, and uses only that descriptor.

// The entries of a daemon's directory.
const (
	outputName = "output" // root's
	pipesName  = "pipes"  // the user's
	logsName   = "logs"   // the user's
)

// directory is a daemon's directory, open and checked. Only root can change its entries.
type directory struct {
	*os.File
	shm  int    // the directory above. The user may be able to change its entries.
	name string // in shm
	info unix.Stat_t
}

func (dir *directory) fd() int { return int(dir.Fd()) }

func (dir *directory) inode() [2]uint64 { return [2]uint64{dir.info.Dev, dir.info.Ino} }

// close accepts nil.
func (dir *directory) close() {
	if dir != nil {
		_ = dir.Close()
		_ = unix.Close(dir.shm)
	}
}

func (d Daemon) notOurs() error { return errors.New(d.Directory + " is not the daemon's directory") }

// openAt opens whatever directory of root's has the daemon's path below root.
func (d Daemon) openAt(root string) (*directory, error) {
	shm, err := unix.Open(root+filepath.Dir(d.Directory), unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", filepath.Dir(d.Directory), err)
	}
	dir := &directory{shm: shm, name: filepath.Base(d.Directory)}
	fd, err := unix.Openat(shm, dir.name, unix.O_PATH|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		_ = unix.Close(shm)
		return nil, fmt.Errorf("%s: %w", d.Directory, err)
	}
	dir.File = os.NewFile(uintptr(fd), d.Directory)
	err = unix.Fstat(fd, &dir.info)
	if err != nil || dir.info.Uid != 0 || dir.info.Mode&0o022 != 0 {
		dir.close()
		return nil, d.notOurs()
	}
	return dir, nil
}

// makeDirectory needs no descriptor: mkdir follows no link at the end of its path, and changes nothing that exists.
func (d Daemon) makeDirectory() error { return os.Mkdir(d.Directory, 0o700) }

// openNew opens what makeDirectory has made. It fails if something else has taken its place.
func (d Daemon) openNew() (*directory, error) {
	dir, err := d.openAt("")
	if err == nil && !dir.isEmpty() {
		dir.close()
		return nil, d.notOurs()
	}
	return dir, err
}

func (dir *directory) isEmpty() bool {
	entries, err := dir.open(".", unix.O_DIRECTORY)
	if err != nil {
		return false
	}
	defer func() { _ = entries.Close() }()
	_, err = entries.Readdirnames(1)
	return errors.Is(err, io.EOF)
}

// findDirectory opens the directory that the record is about, or returns nil. If the job has its own /dev/shm, we can
// reach it only through /proc/PID/root of a daemon's process. If no such process is left, Slurm removes that /dev/shm.
func (d Daemon) findDirectory(alive []*os.Process) *directory {
	roots := []string{""}
	if len(alive) > 0 {
		roots = append(roots, fmt.Sprintf("/proc/%d/root", alive[0].Pid))
	}
	for _, root := range roots {
		dir, err := d.openAt(root)
		if err != nil {
			continue
		}
		// The inode is recorded before anything is put into the directory.
		if d.Inode == dir.inode() || d.Inode == [2]uint64{} && dir.isEmpty() {
			return dir
		}
		dir.close()
	}
	return nil
}

func (dir *directory) open(name string, flags int) (*os.File, error) {
	fd, err := unix.Openat(dir.fd(), name, flags|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), name), nil
}

// fill makes the user's two directories, and returns a file for the daemon's output.
func (dir *directory) fill(user User) (*os.File, error) {
	for _, name := range []string{pipesName, logsName} {
		if err := unix.Mkdirat(dir.fd(), name, 0o700); err != nil {
			return nil, err
		}
		if err := unix.Fchownat(dir.fd(), name, int(user.UID), int(user.GID), unix.AT_SYMLINK_NOFOLLOW); err != nil {
			return nil, err
		}
	}
	if err := unix.Fchmodat(dir.fd(), ".", 0o711, 0); err != nil {
		return nil, err
	}
	return dir.open(outputName, unix.O_RDWR|unix.O_CREAT|unix.O_EXCL)
}

// hasSocket reports whether the daemon has begun to listen.
func (dir *directory) hasSocket() bool {
	var info unix.Stat_t
	return unix.Fstatat(dir.fd(), pipesName+"/control", &info, unix.AT_SYMLINK_NOFOLLOW) == nil
}

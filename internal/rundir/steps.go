package rundir

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// A step is live while its slurmstepd holds a flock on the step's directory. The kernel
// drops that lock however the process ends; a process id could be reused, and means
// nothing in another namespace.

// IsStepName reports whether a name could be a step's directory's, and so is safe in a path.
func IsStepName(name string) bool {
	job, rest, _ := strings.Cut(name, ".")
	_, err := strconv.ParseUint(job, 10, 32)
	return err == nil && rest != "" && !strings.ContainsAny(rest, "/\x00")
}

// Step returns the path of a step's directory.
func (d Dir) Step(name string) string { return d.File("steps/" + name) }

// Steps returns the name of each step's directory, live or not. It finds none in a Dir that fails Check.
func (d Dir) Steps() (names []string) {
	if d.Check() != nil {
		return nil
	}
	entries, _ := os.ReadDir(d.File("steps"))
	for _, entry := range entries {
		if IsStepName(entry.Name()) {
			names = append(names, entry.Name())
		}
	}
	return names
}

// StepsOf is Steps for one job.
func (d Dir) StepsOf(job uint32) []string {
	prefix := fmt.Sprint(job, ".")
	return slices.DeleteFunc(d.Steps(), func(name string) bool { return !strings.HasPrefix(name, prefix) })
}

// CreateStep makes a step's directory, locks it, and calls pass with the lock.
func (d Dir) CreateStep(name string, pass func(lock *os.File) error) error {
	// The directory gets its name only when locked, or an epilog could take the step for ended.
	hidden := d.Step("." + name)
	if err := os.Mkdir(hidden, 0o700); err != nil {
		return err
	}
	defer func() { _ = os.Remove(hidden) }()
	lock, err := os.Open(hidden)
	if err != nil {
		return err
	}
	defer func() { _ = lock.Close() }()
	if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB); err != nil {
		return err
	}
	if err := pass(lock); err != nil {
		return err
	}
	return os.Rename(hidden, d.Step(name))
}

// IsLive reports whether a step still runs. If that cannot be told, it does: its GPU is then left alone.
func (d Dir) IsLive(name string) bool {
	fd, err := unix.Open(d.Step(name), unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return !errors.Is(err, fs.ErrNotExist)
	}
	defer func() { _ = unix.Close(fd) }()
	return unix.Flock(fd, unix.LOCK_SH|unix.LOCK_NB) != nil
}

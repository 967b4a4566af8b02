package cmode

import (
	"cmp"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"gpu_cmode/internal/mps"
)

// A step is live while its slurmstepd holds a flock on the step's folder. The kernel
// drops that lock however the process ends; a process id could be reused, and means
// nothing in another namespace.

func (s state) stepsDir() string { return s.dir + "/steps" }

func (s state) stepDir(folder string) string { return filepath.Join(s.stepsDir(), folder) }

// prefix starts the name of each folder that the step has had.
func (s Step) prefix() string { return fmt.Sprintf("%d.%s.", s.Job, s.Name()) }

// Begin prepares for a step with a request, and names the folder that must be created and
// locked for it under /run/gpu_cmode/steps.
func (n *Node) Begin(step Step) (folder string, err error) {
	return fmt.Sprintf("%s%x", step.prefix(), time.Now().UnixNano()), n.state.create()
}

// hold creates a step's folder, and gives its lock to keep.
func (s state) hold(folder string, keep func(lock *os.File) error) error {
	// The folder gets its name only when locked, or an epilog could take the step for ended.
	hidden := s.stepDir("." + folder)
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
	if err := keep(lock); err != nil {
		return err
	}
	return os.Rename(hidden, s.stepDir(folder))
}

// isStepFolder reports whether a name could be from Begin, and so is safe in a path.
func isStepFolder(name string) bool {
	digits, rest, _ := strings.Cut(name, ".")
	_, err := strconv.ParseUint(digits, 10, 32)
	return err == nil && rest != "" && !strings.ContainsAny(rest, "/\x00")
}

// end makes this process take a step for ended, though its slurmstepd still has the lock.
// Others so never see an ordinary release as something to mend.
func (s state) end(step Step) { s.ended.Store(cmp.Or(step.Folder, step.prefix()), true) }

func (s state) isEnding(folder string) bool {
	_, byName := s.ended.Load(folder)
	_, byPrefix := s.ended.Load(folder[:strings.LastIndexByte(folder, '.')+1])
	return byName || byPrefix
}

func (s state) open(folder string) (*os.File, error) {
	return os.OpenFile(s.stepDir(folder), unix.O_DIRECTORY|unix.O_NOFOLLOW, 0)
}

func isLocked(dir *os.File) bool { return unix.Flock(int(dir.Fd()), unix.LOCK_SH|unix.LOCK_NB) != nil }

// alive reports whether a step still runs. In doubt it does: its GPU is then left alone.
func (s state) alive(folder string) bool {
	if s.isEnding(folder) {
		return false
	}
	dir, err := s.open(folder)
	if err != nil {
		return !errors.Is(err, fs.ErrNotExist)
	}
	defer func() { _ = dir.Close() }()
	return isLocked(dir)
}

// split sorts a record's claims into the live and the dead. The record may be nil.
func (s state) split(r *record) (live, dead []claim) {
	if r == nil {
		return nil, nil
	}
	for _, c := range r.Claims {
		if s.alive(c.Folder) {
			live = append(live, c)
		} else {
			dead = append(dead, c)
		}
	}
	return live, dead
}

// endedSteps returns the folders of the steps that have ended.
func (s state) endedSteps() (folders []string) {
	entries, _ := os.ReadDir(s.stepsDir())
	for _, entry := range entries {
		if isStepFolder(entry.Name()) && !s.alive(entry.Name()) {
			folders = append(folders, entry.Name())
		}
	}
	return folders
}

// sweep removes the folders of ended steps that have left no claim and no daemon. One that
// stays is how a hook knows, without starting a worker, that there is something to mend.
func (s state) sweep() {
	ended := s.endedSteps()
	devices, err := s.recorded()
	if err != nil {
		return
	}
	for _, device := range devices {
		r, err := s.load(device)
		if err != nil {
			return // it could mention any of them
		}
		ended = slices.DeleteFunc(ended, r.mentions)
	}
	for _, folder := range ended {
		if len(mps.List(s.stepDir(folder))) == 0 {
			_ = os.RemoveAll(s.stepDir(folder)) // the next sweep tries again
		}
	}
}

func (r *record) mentions(folder string) bool {
	return r != nil && slices.ContainsFunc(r.Claims, func(c claim) bool { return c.Folder == folder })
}

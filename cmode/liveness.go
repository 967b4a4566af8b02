package cmode

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// A step is live while its slurmstepd holds a flock on the step's folder. The kernel
// drops that lock however the process ends; a process id could be reused, and means
// nothing in another namespace.

func (s state) stepsDir() string { return s.dir + "/steps" }

// Begin prepares for a step with a request, and names the folder that its slurmstepd
// must create and lock under /run/gpu_cmode/steps.
func (n *Node) Begin(step Step) (folder string, err error) {
	return fmt.Sprintf("%d.%s.%x", step.Job, step.Name(), time.Now().UnixNano()), n.state.create()
}

// isStepFolder reports whether a name could be from Begin, and so is safe in a path.
func isStepFolder(name string) bool {
	digits, rest, _ := strings.Cut(name, ".")
	_, err := strconv.ParseUint(digits, 10, 32)
	return err == nil && rest != "" && !strings.ContainsAny(rest, "/\x00")
}

// alive reports whether a step still runs. In doubt it does: its GPU is then left alone.
func (s state) alive(folder string) bool {
	fd, err := unix.Open(filepath.Join(s.stepsDir(), folder), unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return !errors.Is(err, fs.ErrNotExist)
	}
	defer func() { _ = unix.Close(fd) }()
	return unix.Flock(fd, unix.LOCK_SH|unix.LOCK_NB) != nil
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

// sweep removes the folders of ended steps that no record mentions. One that stays is
// how a later epilog knows, without starting a worker, that there is something to mend.
func (s state) sweep() {
	entries, _ := os.ReadDir(s.stepsDir())
	ended := map[string]bool{}
	for _, entry := range entries {
		if isStepFolder(entry.Name()) && !s.alive(entry.Name()) {
			ended[entry.Name()] = true
		}
	}
	devices, err := s.recorded()
	if err != nil {
		return
	}
	for _, device := range devices {
		r, err := s.load(device)
		if err != nil {
			return // it could mention any of them
		}
		if r != nil {
			for _, c := range r.Claims {
				delete(ended, c.Folder)
			}
		}
	}
	for folder := range ended {
		_ = os.RemoveAll(filepath.Join(s.stepsDir(), folder)) // the next sweep tries again
	}
}

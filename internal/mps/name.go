package mps

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"gpu_cmode/internal/rundir"
)

// A launcher copies the first node's PipesVar to the other nodes, and a login over ssh knows only
// the job's number. So on each node one daemon of a job has the same name: a link of root's to its pipes.

func (d Daemon) name() string { return fmt.Sprint(folderPrefix, d.Job()) }

// TasksPipes returns the value of PipesVar for the daemon's clients.
func (d Daemon) TasksPipes() string {
	if d.Named {
		return d.name()
	}
	return d.Pipes()
}

// takeName gives the job's name to a daemon that is on record, unless another of the job's has it.
// Anyone can guess the name. What a user has put there is renamed aside, and never opened.
func (k *Keeper) takeName(d Daemon) bool {
	defer d.lockNames()()
	if target := rootsLink(d.name()); target != "" {
		others, _ := k.copiesIn(k.Dir.StepsOf(d.Job()))
		if slices.ContainsFunc(others, func(other Daemon) bool { return other.Pipes() == target }) {
			return false
		}
		_ = os.Remove(d.name()) // a daemon that has gone has left it
	}
	link := fmt.Sprintf("%s.taken.%016x", d.name(), rand.Uint64())
	if os.Symlink(d.Pipes(), link) != nil {
		return false
	}
	// Each of these is one step, so a user who makes and removes the name in a loop cannot win for long.
	for range 100 {
		for _, how := range []uint{unix.RENAME_NOREPLACE, unix.RENAME_EXCHANGE} {
			if unix.Renameat2(unix.AT_FDCWD, link, unix.AT_FDCWD, d.name(), how) == nil {
				return true
			}
		}
	}
	_ = os.Remove(link)
	return false
}

// removeName takes the job's name away if this daemon has it. The daemon's folder is in shm.
func (d Daemon) removeName(shm string) error {
	defer d.lockNames()()
	if path := shm + "/" + filepath.Base(d.name()); rootsLink(path) == d.Pipes() {
		return os.Remove(path)
	}
	return nil
}

// lockNames keeps two daemons of a job from changing the name at once. Without /run, no other starts.
func (d Daemon) lockNames() (unlock func()) {
	if dir := rundir.Dir(filepath.Join(d.Dir, "../..")); dir.Check() == nil {
		if unlock, err := rundir.Lock(dir.File("names")); err == nil {
			return unlock
		}
	}
	return func() {}
}

// rootsLink returns where a link leads, or "" unless it is root's. In /dev/shm, no user can replace that.
func rootsLink(path string) (target string) {
	var info unix.Stat_t
	if unix.Lstat(path, &info) == nil && info.Uid == 0 {
		target, _ = os.Readlink(path)
	}
	return target
}

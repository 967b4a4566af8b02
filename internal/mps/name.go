package mps

import (
	"fmt"
	"math/rand/v2"
	"path/filepath"
	"slices"

	"golang.org/x/sys/unix"

	"gpu_cmode/internal/rundir"
)

// A launcher such as mpirun copies the first node's PipesVar to the other nodes, and a login over ssh
// knows only the job's number. So on each node, one daemon of a job has the same name:
// /dev/shm/gpu_cmode.JOB, a link of root's to that daemon's pipes.

func (d Daemon) name() string { return fmt.Sprint(directoryPrefix, d.Job()) }

// TasksPipes returns the value of PipesVar for the daemon's clients.
func (d Daemon) TasksPipes() string {
	if d.Named {
		return d.name()
	}
	return d.Pipes()
}

// userCanFollowRootsLink is the rule of fs.protected_symlinks, for a link in a directory with this owner and mode.
func userCanFollowRootsLink(owner, mode uint32) bool {
	const stickyAndOpen = unix.S_ISVTX | unix.S_IWOTH
	return owner == 0 || mode&stickyAndOpen != stickyAndOpen
}

// takeName gives the job's name to a daemon that is on record, unless another of the job's has it.
// Anyone can guess the name. What a user has put there is renamed aside, and never opened.
func (k *Keeper) takeName(d Daemon, shm int) bool {
	var info unix.Stat_t
	if err := unix.Fstat(shm, &info); err != nil || !userCanFollowRootsLink(info.Uid, info.Mode) {
		return false
	}
	unlock := d.lockName()
	defer unlock()
	name := filepath.Base(d.name())
	if target := rootsLink(shm, name); target != "" {
		others, _ := k.copiesIn(k.Dir.StepsOf(d.Job()))
		if slices.ContainsFunc(others, func(other Daemon) bool { return other.Pipes() == target }) {
			return false
		}
		_ = unix.Unlinkat(shm, name, 0) // a daemon that has gone has left it
	}
	link := fmt.Sprintf("%s.taken.%016x", name, rand.Uint64())
	if err := unix.Symlinkat(d.Pipes(), shm, link); err != nil {
		return false
	}
	// Each of these is one step, so a user who makes and removes the name in a loop cannot win for long.
	for range 100 {
		for _, how := range []uint{unix.RENAME_NOREPLACE, unix.RENAME_EXCHANGE} {
			if err := unix.Renameat2(shm, link, shm, name, how); err == nil {
				return true
			}
		}
	}
	_ = unix.Unlinkat(shm, link, 0)
	return false
}

// removeName takes the job's name away if this daemon has it.
func (d Daemon) removeName(shm int) error {
	unlock := d.lockName()
	defer unlock()
	if name := filepath.Base(d.name()); rootsLink(shm, name) == d.Pipes() {
		return unix.Unlinkat(shm, name, 0)
	}
	return nil
}

// lockName keeps two daemons of a job from changing the name at once. Each job has its own lock,
// since a user can stop the helper that holds it. Without /run, no other daemon starts.
func (d Daemon) lockName() (unlock func()) {
	if dir := rundir.Dir(filepath.Join(d.StepDir, "../..")); dir.Check() == nil {
		if unlock, err := rundir.LockForJob(dir.File("names"), d.Job()); err == nil {
			return unlock
		}
	}
	return func() {}
}

// rootsLink returns where a link leads, or "" unless the link is root's.
func rootsLink(shm int, name string) (target string) {
	link, err := unix.Openat(shm, name, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return ""
	}
	defer func() { _ = unix.Close(link) }()
	var info unix.Stat_t
	if err := unix.Fstat(link, &info); err != nil || info.Uid != 0 {
		return ""
	}
	text := make([]byte, unix.PathMax)
	length, _ := unix.Readlinkat(link, "", text) // -1 if it is no link
	return string(text[:max(length, 0)])
}

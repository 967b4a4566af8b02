package mps

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// A daemon lives in its job's cgroups, where no step's end or signal reaches it. Slurm neither
// kills nor waits for a process there. So in one hierarchy the daemon gets a leaf of its own,
// which lists all that it starts, whatever its user makes it do.

const cgroupRoot = "/sys/fs/cgroup"

// Cgroup is a job's cgroup in one hierarchy.
type Cgroup struct {
	Controller string `json:"controller"` // empty on cgroup v2
	Path       string `json:"path"`
}

// jobCgroups reads a task's /proc/self/cgroup. Slurm's names for a job differ, but not those for a step.
func jobCgroups(tasks string) (jobs []Cgroup) {
	for line := range strings.Lines(tasks) {
		fields := strings.SplitN(line, ":", 3)
		if end := strings.LastIndex(fields[len(fields)-1], "/step_"); len(fields) == 3 && end > 0 {
			controller, _, _ := strings.Cut(fields[1], ",")
			jobs = append(jobs, Cgroup{controller, fields[2][:end]})
		}
	}
	return jobs
}

func (c Cgroup) folder() string { return cgroupRoot + filepath.Join("/", c.Controller, c.Path) }

func (c Cgroup) hasLeaf() bool { return c.Controller == "" || c.Controller == "freezer" }

// home returns the cgroup that the daemon is in.
func (d Daemon) home(c Cgroup) string {
	if c.hasLeaf() {
		return filepath.Join(c.folder(), filepath.Base(d.Folder))
	}
	return c.folder()
}

func (d Daemon) enterCgroups() error {
	for _, c := range d.Cgroups {
		var err error
		if c.hasLeaf() {
			err = os.Mkdir(d.home(c), 0o755)
		}
		if err = cmp.Or(err, os.WriteFile(d.home(c)+"/cgroup.procs", []byte(strconv.Itoa(d.PID)), 0)); err != nil {
			return fmt.Errorf("cannot move the MPS daemon into the job's cgroup: %w", err)
		}
	}
	return nil
}

// isInLeaf reports whether a process is in the daemon's own cgroup.
func (d Daemon) isInLeaf(pid int) bool {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", pid))
	return slices.ContainsFunc(d.Cgroups, func(c Cgroup) bool {
		return strings.Contains(string(text), ":"+c.Controller+":"+c.Path+"/"+filepath.Base(d.Folder)+"\n")
	})
}

// leafMembers returns the ids of the processes in the daemon's own cgroup.
func (d Daemon) leafMembers() (pids []string) {
	for _, c := range d.Cgroups {
		if c.hasLeaf() {
			text, _ := os.ReadFile(d.home(c) + "/cgroup.procs")
			pids = append(pids, strings.Fields(string(text))...)
		}
	}
	return pids
}

// removeCgroups is for a daemon whose processes have ended.
func (d Daemon) removeCgroups() (first error) {
	for _, c := range d.Cgroups {
		if c.hasLeaf() {
			first = cmp.Or(first, ignoreMissing(os.Remove(d.home(c))))
		}
		c.removeIfEmpty()
	}
	return first
}

// removeIfEmpty does what the job's last step could not, if the daemon has outlived it. It takes
// the lock under which Slurm makes a step's cgroups, so that no new step loses its job's.
func (c Cgroup) removeIfEmpty() {
	top := filepath.Dir(c.folder())
	if c.Controller != "" {
		top = filepath.Join(cgroupRoot, c.Controller)
	}
	if steps, _ := filepath.Glob(c.folder() + "/step_*"); len(steps) > 0 {
		return
	}
	if lock, err := os.Open(top); err == nil {
		defer func() { _ = lock.Close() }()
		if unix.Flock(int(lock.Fd()), unix.LOCK_EX) == nil {
			_ = unix.Rmdir(c.folder())
		}
	}
}

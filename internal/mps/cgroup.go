package mps

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"

	"golang.org/x/sys/unix"

	"gpu_cmode/internal/cgroup"
)

// A daemon lives in its job's cgroups, where no step's end or signal reaches it. Slurm neither
// kills nor waits for a process there. So in one hierarchy the daemon gets a leaf of its own,
// which lists all that it starts, whatever its user makes it do.

// Tests replace these.
var (
	mounts    = sync.OnceValue(func() cgroup.Mounts { return cgroup.ReadMounts("") })
	cgroupsOf = func(pid int) string {
		text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cgroup", pid)) // a kernel without cgroups has no such file
		return string(text)
	}
)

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

func (c Cgroup) hasLeaf() bool { return c.Controller == "" || c.Controller == "freezer" }

func (d Daemon) leafName() string { return filepath.Base(d.Directory) }

func (d Daemon) enterCgroups() error {
	for _, c := range d.Cgroups {
		path, _ := mounts().Find(c.Controller, c.Path)
		var err error
		if path == "" {
			err = fmt.Errorf("no mount shows %s:%s", c.Controller, c.Path)
		} else if c.hasLeaf() {
			path = filepath.Join(path, d.leafName())
			err = os.Mkdir(path, 0o755)
		}
		if err == nil {
			err = os.WriteFile(path+"/cgroup.procs", []byte(strconv.Itoa(d.PID)), 0)
		}
		if err != nil {
			return fmt.Errorf("cannot move the MPS daemon into the job's cgroup: %w", err)
		}
	}
	return nil
}

// isInLeaf reports whether a process is in the daemon's own cgroup.
func (d Daemon) isInLeaf(pid int) bool {
	its := cgroupsOf(pid)
	return slices.ContainsFunc(d.Cgroups, func(c Cgroup) bool {
		return strings.Contains(its, ":"+c.Controller+":"+c.Path+"/"+d.leafName()+"\n")
	})
}

// leafMembers returns the ids of the processes in the daemon's own cgroup, if it has one.
func (d Daemon) leafMembers() (pids []string, hasLeaf bool) {
	for _, c := range d.Cgroups {
		if leaf, _ := mounts().Find(c.Controller, c.Path+"/"+d.leafName()); leaf != "" {
			text, _ := os.ReadFile(leaf + "/cgroup.procs")
			pids, hasLeaf = append(pids, strings.Fields(string(text))...), true
		}
	}
	return pids, hasLeaf
}

// removeCgroups is for a daemon whose processes have ended.
func (d Daemon) removeCgroups() (first error) {
	for _, c := range d.Cgroups {
		job, top := mounts().Find(c.Controller, c.Path)
		if job == "" {
			continue
		}
		if c.Controller == "" {
			top = filepath.Dir(job)
		}
		err := os.Remove(filepath.Join(job, d.leafName()))
		first = cmp.Or(first, ignoreMissing(err))
		removeIfEmpty(job, top)
	}
	return first
}

// removeIfEmpty removes a job's cgroup, which its last step could not if the daemon has outlived it.
// Slurm locks top while it makes a step's cgroups. So do we, or a new step could lose its job's.
func removeIfEmpty(job, top string) {
	if steps, _ := filepath.Glob(job + "/step_*"); len(steps) > 0 {
		return
	}
	if lock, err := os.Open(top); err == nil {
		defer func() { _ = lock.Close() }()
		if err := unix.Flock(int(lock.Fd()), unix.LOCK_EX); err == nil {
			_ = unix.Rmdir(job)
		}
	}
}

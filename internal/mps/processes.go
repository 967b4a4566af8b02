package mps

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// process is what /proc says of a process.
type process struct {
	uid     uint32
	session string
	inLeaf  bool // it is in the daemon's own cgroup, where only root can put one
	// environment is read only if it matters: for a process that is stuck, the read can hang.
	environment func() []string
}

// owns reports whether a process is the daemon, or something that the daemon has started. If the daemon has no cgroup
// of its own, this goes by its session, in which only its descendants can be. A session's id can be used again, so the
// process must also have the daemon's user, and its random directory in the environment.
func (d Daemon) owns(p process) bool {
	if p.inLeaf {
		return true
	}
	if d.PID == 0 || p.uid != d.UID || p.session != strconv.Itoa(d.PID) {
		return false
	}
	namesPipes := func(entry string) bool { return strings.HasSuffix(entry, "="+d.Pipes()) }
	return slices.ContainsFunc(p.environment(), namesPipes)
}

// processes returns the daemon's processes, with those of known that still run.
func (d Daemon) processes(known []*os.Process) []*os.Process {
	found := slices.DeleteFunc(known, hasEnded)
	for _, pid := range d.candidates() {
		if slices.ContainsFunc(found, func(p *os.Process) bool { return p.Pid == pid }) {
			continue
		}
		// FindProcess comes first. It opens a pidfd, so a later kill cannot hit another process with the same id.
		if pinned, _ := os.FindProcess(pid); d.ownsPID(pid) {
			found = append(found, pinned)
		} else {
			_ = pinned.Release()
		}
	}
	return found
}

// candidates returns the processes in the daemon's own cgroup or, if it has none, all of its user's.
func (d Daemon) candidates() (pids []int) {
	names, hasLeaf := d.leafMembers()
	if !hasLeaf {
		entries, _ := os.ReadDir("/proc")
		for _, entry := range entries {
			names = append(names, entry.Name())
		}
	}
	for _, name := range names {
		if pid, _ := strconv.Atoi(name); pid > 0 && (hasLeaf || ownerOf(pid) == d.UID) {
			pids = append(pids, pid)
		}
	}
	return pids
}

func (d Daemon) ownsPID(pid int) bool {
	return d.owns(process{
		uid: ownerOf(pid), session: status(pid, "NSsid"), inLeaf: d.isInLeaf(pid),
		environment: func() []string { return environmentOf(pid) },
	})
}

// hasProcesses reports whether the daemon, or anything that it has started, still runs.
func (d Daemon) hasProcesses() bool { return slices.ContainsFunc(d.candidates(), d.ownsPID) }

// HasDied reports whether a daemon that steps may join is gone. Its server may still run.
func (d Daemon) HasDied() bool {
	// Outside a job's own PID namespace, the daemon has another id.
	isDaemon := func(pid int) bool {
		return status(pid, "NSpid") == strconv.Itoa(d.PID) && status(pid, "State") != "(zombie)" && d.ownsPID(pid)
	}
	return d.PID != 0 && !d.Closed && !isDaemon(d.PID) && !slices.ContainsFunc(d.candidates(), isDaemon)
}

// ownerOf returns 0, which is no daemon's user, for a process that has gone.
func ownerOf(pid int) uint32 {
	var info unix.Stat_t
	_ = unix.Stat(fmt.Sprint("/proc/", pid), &info)
	return info.Uid
}

func environmentOf(pid int) []string {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/environ", pid))
	return strings.Split(string(text), "\x00")
}

// status returns the last word of a line in /proc/PID/status. For an id, that is its value
// in the job's own PID namespace.
func status(pid int, key string) string {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	_, rest, _ := strings.Cut(string(text), "\n"+key+":")
	line, _, _ := strings.Cut(rest, "\n")
	return line[strings.LastIndexAny(line, " \t")+1:]
}

func hasEnded(p *os.Process) bool {
	if p.Signal(unix.Signal(0)) != nil {
		return true
	}
	return status(p.Pid, "State") == "(zombie)" && status(p.Pid, "Threads") == "1"
}

package mps

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"gpu_cmode/internal/timed"
)

// quitPatience is how long a daemon may take to quit. It gives its clients one second.
const quitPatience = 3 * time.Second

// Stop ends daemons and their servers, and removes their folders and records.
func Stop(daemons []Daemon, timeout time.Duration, nvidiaPath []string, log func(string)) error {
	late := fmt.Errorf("it did not end within %gs", timeout.Seconds())
	errs := make(chan error)
	for _, d := range daemons {
		go func() {
			_, err := timed.Run(timeout, late, func() (any, error) { return nil, d.stop(timeout, true, nvidiaPath, log) })
			if err != nil {
				err = fmt.Errorf("process %d with %s: %w", d.PID, d.Folder, err)
			}
			errs <- err
		}()
	}
	var first error
	for range daemons {
		first = cmp.Or(first, <-errs)
	}
	return first
}

func (d Daemon) stop(timeout time.Duration, politely bool, nvidiaPath []string, log func(string)) error {
	alive, root := d.processes(nil), ""
	if _, err := os.Lstat(d.Folder); err != nil && len(alive) > 0 {
		// The job has its own /dev/shm. Once no process is left there, Slurm removes it with the job.
		if dir, err := os.Open(fmt.Sprintf("/proc/%d/root", alive[0].Pid)); err == nil {
			defer func() { _ = dir.Close() }()
			root = fmt.Sprint("/proc/self/fd/", dir.Fd())
		}
	}
	if politely && len(alive) > 0 {
		ctx, stop := timed.Limit(min(quitPatience, timeout/2), context.DeadlineExceeded)
		defer stop()
		for told := d.untraceable().tell(ctx, "quit -t 1", root, nvidiaPath) == nil; told && len(alive) > 0 && ctx.Err() == nil; {
			time.Sleep(pollInterval)
			alive = slices.DeleteFunc(alive, hasEnded)
		}
	}
	ctx, stop := timed.Limit(timeout, errors.New("it outlives SIGKILL"))
	defer stop()
	for alive = d.processes(alive); len(alive) > 0; alive = d.processes(alive) {
		if ctx.Err() != nil {
			return context.Cause(ctx)
		}
		for _, process := range alive {
			_ = process.Kill()
		}
		time.Sleep(pollInterval)
	}
	// What a user has left is litter, and no fault of the node.
	if _, err := timed.Run(timeout/4, errors.New("it holds too much"), func() (any, error) { return nil, d.removeFolder(root) }); err != nil {
		log(fmt.Sprintf("leaving %s for the administrator to remove: %v", d.Folder, err))
	}
	return ignoreMissing(os.Remove(d.recordPath()))
}

// untraceable is for a program that runs as the user, but outside the job's cgroups. With a
// group that the user lacks, the user cannot attach to it and so escape from the job.
func (d Daemon) untraceable() Daemon {
	gid := uint32(65534)
	for gid == d.GID || slices.Contains(d.Groups, gid) {
		gid--
	}
	d.GID, d.Groups = gid, nil
	return d
}

// processes returns the daemon and what it has started, with those of known that still
// run. Only the daemon's descendants can be in its session. A process id is used again
// once they have all ended, but not together with the user and the folder's random name.
func (d Daemon) processes(known []*os.Process) []*os.Process {
	found := slices.DeleteFunc(known, hasEnded)
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		pid, err := strconv.Atoi(entry.Name())
		var info unix.Stat_t
		if err != nil || d.PID == 0 || unix.Stat("/proc/"+entry.Name(), &info) != nil || info.Uid != d.UID ||
			slices.ContainsFunc(found, func(p *os.Process) bool { return p.Pid == pid }) {
			continue
		}
		// Before the checks: where the kernel can, this pins the process that they are about.
		process, _ := os.FindProcess(pid)
		if status(pid, "NSsid") == strconv.Itoa(d.PID) && d.isInEnvironment(pid) {
			found = append(found, process)
		} else {
			_ = process.Release()
		}
	}
	return found
}

func (d Daemon) isInEnvironment(pid int) bool {
	environment, _ := os.ReadFile(fmt.Sprintf("/proc/%d/environ", pid))
	return bytes.Contains(environment, []byte("="+d.Pipes()+"\x00"))
}

// status returns the last word of a line in /proc/PID/status. For an id, that is its value
// in the job's own PID namespace.
func status(pid int, key string) string {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	_, rest, _ := strings.Cut(string(text), "\n"+key+":")
	line, _, _ := strings.Cut(rest, "\n")
	return line[strings.LastIndexAny(line, " \t")+1:]
}

func hasEnded(process *os.Process) bool {
	return process.Signal(unix.Signal(0)) != nil || status(process.Pid, "State") == "(zombie)" && status(process.Pid, "Threads") == "1"
}

func ignoreMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

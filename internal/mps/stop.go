package mps

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"slices"
	"time"

	"gpu_cmode/internal/timed"
)

// quitPatience is how long a daemon may take to quit. It gives its clients one second.
const quitPatience = 3 * time.Second

// Stop ends the daemon and its server, and removes its folder and its cgroup.
func (d Daemon) Stop(timeout time.Duration, nvidiaPath []string, log func(string)) error {
	alive := d.processes(nil)
	root, done := d.rootOf(alive)
	defer done()
	if len(alive) > 0 {
		ctx, stop := timed.Limit(min(quitPatience, timeout/2), context.DeadlineExceeded)
		defer stop()
		for told := d.untraceable().tell(ctx, "quit -t 1", root, nvidiaPath) == nil; told && len(alive) > 0 && ctx.Err() == nil; {
			time.Sleep(pollInterval)
			alive = slices.DeleteFunc(alive, hasEnded)
		}
	}
	return d.kill(timeout, alive, root, log)
}

// rootOf returns the "/" below which the daemon's folder is, until done is called.
func (d Daemon) rootOf(alive []*os.Process) (root string, done func()) {
	if _, err := os.Lstat(d.Folder); err != nil && len(alive) > 0 {
		// The job has its own /dev/shm. Once no process is left there, Slurm removes it with the job.
		if dir, err := os.Open(fmt.Sprintf("/proc/%d/root", alive[0].Pid)); err == nil {
			return fmt.Sprint("/proc/self/fd/", dir.Fd()), func() { _ = dir.Close() }
		}
	}
	return "", func() {}
}

// kill ends what is left of a daemon whose "/" is at root.
func (d Daemon) kill(timeout time.Duration, alive []*os.Process, root string, log func(string)) error {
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
	if _, err := timed.Run(timeout/4, errors.New("it holds too much"), func() (any, error) {
		return nil, errors.Join(d.removeCgroups(), d.removeFolder(root))
	}); err != nil {
		log(fmt.Sprintf("leaving %s for the administrator to remove: %v", d.Folder, err))
	}
	return nil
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

func ignoreMissing(err error) error {
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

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

// quitTimeout is how long a daemon may take to quit. It gives its clients one second.
const quitTimeout = 3 * time.Second

// Stop ends the daemon and its server, and removes its directory and its cgroup.
func (d Daemon) Stop(timeout time.Duration, nvidiaPath []string, log func(string)) error {
	alive := d.processes(nil)
	dir := d.findDirectory(alive)
	if len(alive) > 0 {
		ctx, stop := timed.Limit(min(quitTimeout, timeout/2), context.DeadlineExceeded)
		defer stop()
		err := d.untraceable().tell(ctx, "quit -t 1", dir, nvidiaPath)
		for err == nil && len(alive) > 0 && ctx.Err() == nil {
			time.Sleep(pollInterval)
			alive = slices.DeleteFunc(alive, hasEnded)
		}
	}
	return d.kill(timeout, alive, dir, log)
}

// kill ends what is left of a daemon. It closes dir, which may be nil.
func (d Daemon) kill(timeout time.Duration, alive []*os.Process, dir *directory, log func(string)) error {
	ctx, stop := timed.Limit(timeout, errors.New("it outlives SIGKILL"))
	defer stop()
	for alive = d.processes(alive); len(alive) > 0; alive = d.processes(alive) {
		if ctx.Err() != nil {
			dir.close()
			return context.Cause(ctx)
		}
		for _, process := range alive {
			_ = process.Kill()
		}
		time.Sleep(pollInterval)
	}
	// Files that a user has left only take up memory, so a failure to remove them is no fault of the node.
	_, err := timed.Run(timeout/4, errors.New("it holds too much"), func() (any, error) {
		defer dir.close() // only now, since the removal goes on after its time limit
		return nil, errors.Join(d.removeCgroups(), d.removeDirectory(dir))
	})
	if err != nil {
		log(fmt.Sprintf("leaving %s for the administrator to remove: %v", d.Directory, err))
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

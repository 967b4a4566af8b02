package mps

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"gpu_cmode/internal/crash"
)

const (
	pollInterval = 2 * time.Millisecond
	areYouThere  = "get_server_list" // a command that changes nothing
)

// start starts a daemon in this process's mounts and in its job's cgroups, and returns it once it answers.
func (k *Keeper) start(ctx context.Context, order Order) (Started, error) {
	d := order.Daemon
	programs, err := findPrograms(k.NvidiaPath)
	if err != nil {
		return Started{Daemon: d}, err
	}
	d.Cgroups, d.Logs, d.Closed = jobCgroups(cgroupsOf(os.Getpid())), order.Logs.Asked, true
	logs, warning := d.makeLogs(ctx, programs, order.Logs)
	// Record it first, so that whatever exists can be found after we are killed.
	if err := d.Save(); err != nil {
		return Started{Daemon: d}, err
	}
	if err := d.makeDirectory(); err != nil {
		return Started{Daemon: d}, d.undoStart(nil, err)
	}
	dir, err := d.openNew()
	if err != nil {
		return Started{Daemon: d}, d.undoStart(nil, err)
	}
	d, err = k.launch(ctx, d, dir, programs, logs, order.CPUs)
	if err != nil {
		return Started{d, warning}, d.undoStart(dir, err)
	}
	dir.close()
	return Started{d, warning}, nil
}

// undoStart closes dir, and returns cause. If anything of the daemon stays, so does its record, for the release.
func (d Daemon) undoStart(dir *directory, cause error) error {
	err := d.kill(time.Second, nil, dir, func(string) {})
	if err == nil {
		_ = d.RemoveRecord()
	}
	return cause
}

// launch returns the daemon as far as it has got, also with an error.
func (k *Keeper) launch(
	ctx context.Context, d Daemon, dir *directory, programs programs, logs, cpus string,
) (Daemon, error) {
	d.Inode = dir.inode()
	if err := d.Save(); err != nil {
		return d, err
	}
	output, err := dir.fill(d.User)
	if err != nil {
		return d, fmt.Errorf("%s: %w", d.Directory, err)
	}
	defer func() { _ = output.Close() }()
	// The shell holds the daemon back until it is on record, and in the job's cgroups. The daemon stays in the
	// foreground: with -d, only files that the user can write would tell its process id.
	const waitThenStart = `read -r _ && exec "$0" -f </dev/null`
	cmd := programs.command(context.Background(), d.User, "/bin/sh", "-c", waitThenStart, programs.control)
	cmd.Env = append(cmd.Env, PipesVar+"="+d.Pipes(), LogsVar+"="+logs, "CUDA_VISIBLE_DEVICES="+d.GPUs.UUIDs())
	cmd.Stdout, cmd.Stderr = output, output
	gate, err := cmd.StdinPipe()
	if err == nil {
		err = startUnblocked(cmd)
	}
	if err != nil {
		return d, err
	}
	defer func() { _ = gate.Close() }()
	d.PID = cmd.Process.Pid
	if err := d.Save(); err != nil {
		return d, err
	}
	if err := d.enterCgroups(); err != nil {
		return d, err
	}
	// The daemon has inherited one task's CPUs, which that task may keep busy, so it gets all the job's.
	// If Slurm has not named those, this call fails and changes nothing.
	_ = unix.SchedSetaffinity(d.PID, parseCPUs(cpus))
	_, _ = io.WriteString(gate, "\n") // if the shell has died, Wait says so

	if err := d.awaitAnswer(ctx, cmd, dir, programs); err != nil {
		return d, fmt.Errorf("%w; %s", err, d.lastWords(programs, logs, output))
	}
	if d.Named {
		d.Named = k.takeName(d, dir.shm)
	}
	d.Closed = false
	return d, d.Save()
}

// parseCPUs reads a list such as "0-3,8".
func parseCPUs(list string) *unix.CPUSet {
	var set unix.CPUSet
	for item := range strings.SplitSeq(list, ",") {
		first, last := 0, -1
		if count, _ := fmt.Sscanf(item, "%d-%d", &first, &last); count == 1 {
			last = first
		}
		for cpu := first; cpu <= last; cpu++ {
			set.Set(cpu)
		}
	}
	return &set
}

func (d Daemon) awaitAnswer(ctx context.Context, cmd *exec.Cmd, dir *directory, programs programs) error {
	ended := make(chan struct{})
	crash.Go(func() {
		_ = cmd.Wait()
		close(ended)
	})
	for {
		select {
		case <-ended:
			return fmt.Errorf("the MPS daemon did not start: %s", cmd.ProcessState)
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(pollInterval):
		}
		if !dir.hasSocket() {
			continue
		}
		if err := d.tell(ctx, areYouThere, dir, programs.directories); err == nil {
			return nil
		}
	}
}

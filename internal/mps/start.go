package mps

import (
	"cmp"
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
	if d, err = k.launch(ctx, d, programs, logs, order.CPUs); err != nil && d.kill(time.Second, nil, "", func(string) {}) == nil {
		_ = d.RemoveRecord() // if either fails, the record stays for the release
	}
	return Started{d, warning}, err
}

// makeFolders returns a file for the daemon's output.
func (d *Daemon) makeFolders() (*os.File, error) {
	if err := os.Mkdir(d.Folder, 0o700); err != nil {
		return nil, err
	}
	output, err := os.Create(d.Folder + "/output")
	for _, dir := range []string{d.Pipes(), d.privateLogs()} {
		err = cmp.Or(err, os.Mkdir(dir, 0o700), os.Chown(dir, int(d.UID), int(d.GID)))
	}
	var info unix.Stat_t
	err = cmp.Or(err, unix.Lstat(d.Folder, &info), os.Chmod(d.Folder, 0o711))
	d.Inode = [2]uint64{info.Dev, info.Ino}
	return output, err
}

// launch returns the daemon as far as it has got, also with an error.
func (k *Keeper) launch(ctx context.Context, d Daemon, programs programs, logs, cpus string) (Daemon, error) {
	output, err := d.makeFolders()
	if err != nil {
		return d, err
	}
	defer func() { _ = output.Close() }()
	// The shell holds the daemon back until it is on record, and in the job's cgroups. With -d,
	// only files that the user can write would tell its process id.
	cmd := programs.command(context.Background(), d.User, "/bin/sh", "-c", `read -r _ && exec "$0" -f </dev/null`, programs.control)
	cmd.Env = append(cmd.Env, PipesVar+"="+d.Pipes(), LogsVar+"="+logs, "CUDA_VISIBLE_DEVICES="+uuids(d.GPUs))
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
	// Our own CPUs are the task's, and a rank may spin there. With no list, this fails and the daemon keeps those.
	_ = unix.SchedSetaffinity(d.PID, parseCPUs(cpus))
	_, _ = io.WriteString(gate, "\n") // if the shell has died, Wait says so

	if err := d.awaitAnswer(ctx, cmd, programs); err != nil {
		return d, fmt.Errorf("%w; %s", err, d.lastWords(programs, logs, output))
	}
	d.Closed, d.Named = false, d.Named && k.takeName(d)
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

func (d Daemon) awaitAnswer(ctx context.Context, cmd *exec.Cmd, programs programs) error {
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
		if _, err := os.Lstat(d.Pipes() + "/control"); err == nil && d.tell(ctx, areYouThere, "", programs.folders) == nil {
			return nil
		}
	}
}

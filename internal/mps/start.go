package mps

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"gpu_cmode/internal/crash"
)

const pollInterval = 2 * time.Millisecond

// Start starts the daemon in the caller's cgroups, and returns it once it answers. Of one
// that has started before, it only checks that it answers.
func (d Daemon) Start(ctx context.Context, user User, nvidiaPath []string) (Daemon, error) {
	if user.UID == 0 {
		return d, errors.New("a daemon of root's would serve every user: submit the job as another user")
	}
	if d.PID != 0 {
		if err := d.tell(ctx, "get_server_list", "", nvidiaPath); err != nil {
			return d, cmp.Or(context.Cause(ctx), errors.New("the MPS daemon of the job's script no longer answers"))
		}
		return d, nil
	}
	programs, err := findPrograms(nvidiaPath)
	if err != nil {
		return d, err
	}
	d.User = user
	// Record it first, so that whatever exists can be found after we are killed.
	if err := d.save(); err != nil {
		return d, err
	}
	err = d.launch(ctx, programs)
	if err != nil {
		_ = d.stop(time.Second, false, nvidiaPath, func(string) {}) // if this fails, the record stays for the release
	}
	return d, err
}

func (d Daemon) logs() string { return d.Folder + "/logs" }

// makeFolders returns a file for the daemon's output.
func (d *Daemon) makeFolders() (*os.File, error) {
	if err := os.Mkdir(d.Folder, 0o700); err != nil {
		return nil, err
	}
	output, err := os.Create(d.Folder + "/output")
	for _, dir := range []string{d.Pipes(), d.logs()} {
		err = cmp.Or(err, os.Mkdir(dir, 0o700), os.Chown(dir, int(d.UID), int(d.GID)))
	}
	var info unix.Stat_t
	err = cmp.Or(err, unix.Lstat(d.Folder, &info), os.Chmod(d.Folder, 0o711))
	d.Inode = [2]uint64{info.Dev, info.Ino}
	return output, err
}

func (d *Daemon) launch(ctx context.Context, programs programs) error {
	output, err := d.makeFolders()
	if err != nil {
		return err
	}
	defer func() { _ = output.Close() }()
	// The shell holds the daemon back until its process id is on record. With -d, only
	// files that the user can write would tell that id.
	cmd := programs.command(context.Background(), d.User, "/bin/sh", "-c", `read -r _ && exec "$0" -f </dev/null`, programs.control)
	cmd.Env = append(cmd.Env, PipesVar+"="+d.Pipes(), "CUDA_MPS_LOG_DIRECTORY="+d.logs(), "CUDA_VISIBLE_DEVICES="+uuids(d.GPUs))
	cmd.Stdout, cmd.Stderr = output, output
	gate, err := cmd.StdinPipe()
	if err == nil {
		err = startUnblocked(cmd)
	}
	if err != nil {
		return err
	}
	defer func() { _ = gate.Close() }()
	d.PID = cmd.Process.Pid
	if err := d.save(); err != nil {
		return err
	}
	_, _ = io.WriteString(gate, "\n") // if the shell has died, Wait says so

	ended := make(chan struct{})
	crash.Go(func() {
		_ = cmd.Wait()
		close(ended)
	})
	for {
		select {
		case <-ended:
			words := make([]byte, 200)
			n, _ := output.ReadAt(words, 0)
			return fmt.Errorf("the MPS daemon did not start: %s, with the output %q", cmd.ProcessState, strings.TrimSpace(string(words[:n])))
		case <-ctx.Done():
			return context.Cause(ctx)
		case <-time.After(pollInterval):
		}
		if _, err := os.Lstat(d.Pipes() + "/control"); err == nil && d.tell(ctx, "get_server_list", "", programs.folders) == nil {
			return nil
		}
	}
}

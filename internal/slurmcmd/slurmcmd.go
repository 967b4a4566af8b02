// Package slurmcmd finds and runs Slurm's own commands. The worker and gpu-cmode check both use it,
// so check misses a command exactly when a job would.
package slurmcmd

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os/exec"
	"path/filepath"
	"syscall"

	"gpu_cmode/internal/timed"
)

// ErrNotInstalled is in the error of Find.
var ErrNotInstalled = errors.New("is not installed")

// Find looks for a command beside daemon, which is the path of slurmd or slurmstepd, and then in the
// system's directories. It does not use PATH, since a worker has none. daemon may be empty.
func Find(daemon, name string) (string, error) {
	dirs := []string{"/usr/sbin", "/usr/bin", "/usr/local/sbin", "/usr/local/bin"}
	if daemon != "" {
		dirs = append([]string{filepath.Join(daemon, "../../bin"), filepath.Dir(daemon)}, dirs...)
	}
	for _, dir := range dirs {
		if path, err := exec.LookPath(filepath.Join(dir, name)); err == nil {
			return path, nil
		}
	}
	return "", fmt.Errorf("%s %w", name, ErrNotInstalled)
}

// Run returns what a command has printed on its standard output. The command dies with this process.
// After a failure, the error wraps an *exec.ExitError, which has the command's standard error.
func Run(ctx context.Context, env []string, path string, args ...string) (string, error) {
	cmd := exec.CommandContext(ctx, path, args...)
	cmd.Env = env
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	output, err := timed.Start(cmd.Output).Wait(ctx) // if a site's wrapper is killed, its child still has the pipe
	var exit *exec.ExitError
	switch name := filepath.Base(path); {
	case err != nil && ctx.Err() != nil:
		return "", errors.New(name + " did not answer in time")
	case errors.As(err, &exit) && len(exit.Stderr) > 0:
		return string(output), fmt.Errorf("%s says %.200q, with %w", name, lastLine(exit.Stderr), err)
	case err != nil:
		return string(output), fmt.Errorf("%s failed: %w", name, err)
	}
	return string(output), nil
}

func lastLine(text []byte) []byte {
	text = bytes.TrimSpace(text)
	return text[bytes.LastIndexByte(text, '\n')+1:]
}

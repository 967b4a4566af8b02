package worker

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"

	"gpu_cmode/internal/config"

	"golang.org/x/sys/unix"
)

// missedDefault returns the partition's default for a step that has found no note of it.
// Slurm can skip the prolog of a requeued job.
func (w worker) missedDefault(channel socket) (config.Request, error) {
	partition := w.env[partitionVar]
	hasDefault := func(name string) bool { return w.settings.Partitions[name] != "" }
	if !slices.ContainsFunc(strings.Split(partition, ","), hasDefault) {
		return config.Request{}, nil
	}
	// Slurm overwrites the variable only in the batch step.
	if w.step.Name() != "batch" {
		var err error
		if partition, err = w.askPartition(channel); err != nil {
			return config.Request{}, fmt.Errorf("the partition's default mode is not set: Slurm skipped the job's prolog, and squeue failed: %w", err)
		}
	}
	return config.Request{Mode: w.settings.Partitions[partition], Weak: hasDefault(partition)}, nil
}

// askPartition runs the squeue that was installed with slurmstepd, which made the channel.
func (w worker) askPartition(channel socket) (string, error) {
	peer, err := unix.GetsockoptUcred(int(channel), unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return "", err
	}
	slurmstepd, err := os.Readlink(fmt.Sprintf("/proc/%d/exe", peer.Pid))
	if err != nil {
		return "", err
	}
	ctx, cancel := context.WithTimeout(context.Background(), controllerTimeout)
	defer cancel()
	job := fmt.Sprint(w.step.Job)
	squeue := exec.CommandContext(ctx, filepath.Join(slurmstepd, "../../bin/squeue"), "--noheader", "--local", "--jobs="+job, "--format=%A %P")
	if conf := w.env["SLURM_CONF"]; conf != "" {
		squeue.Env = []string{"SLURM_CONF=" + conf}
	}
	squeue.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	output, err := squeue.Output()
	if err != nil {
		return "", err
	}
	return partitionOf(job, string(output)), nil
}

// partitionOf reads squeue's answer, which for an array's own id has a line for each element.
func partitionOf(job, output string) string {
	for line := range strings.Lines(output) {
		if partition, ok := strings.CutPrefix(strings.TrimSpace(line), job+" "); ok {
			return partition
		}
	}
	return ""
}

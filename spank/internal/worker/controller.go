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

	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/slurmconf"

	"golang.org/x/sys/unix"
)

// controller asks slurmctld about a job. That is only for what the job's prolog has not noted.
type controller struct {
	job uint32
	run func(program string, args ...string) (output string, err error)
}

// missedDefault returns the partition's default for a step that has found no note of it.
// Slurm can skip the prolog of a requeued job.
func (w worker) missedDefault(slurm controller) (nvidia.Mode, error) {
	partition := w.env[partitionVar]
	hasDefault := func(name string) bool { return w.settings.Partitions[name] != "" }
	if !slices.ContainsFunc(strings.Split(partition, ","), hasDefault) {
		return "", nil
	}
	// Slurm overwrites the variable only in the batch step.
	if w.step.Name() != "batch" {
		job := fmt.Sprint(slurm.job)
		output, err := slurm.run("squeue", "--noheader", "--local", "--jobs="+job, "--format=%A %P")
		if err != nil {
			return "", fmt.Errorf("the partition's default mode is not set: Slurm skipped the job's prolog, and squeue failed: %w", err)
		}
		partition = partitionOf(job, output)
	}
	return w.settings.Partitions[partition], nil
}

// controller runs the programs that were installed with slurmstepd, which made the channel.
func (w worker) controller(channel socket) controller {
	return controller{w.step.Job, func(program string, args ...string) (string, error) {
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
		cmd := exec.CommandContext(ctx, filepath.Join(slurmstepd, "../../bin", program), args...)
		if conf := w.env["SLURM_CONF"]; conf != "" {
			cmd.Env = []string{"SLURM_CONF=" + conf}
		}
		cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
		output, err := cmd.Output()
		return string(output), err
	}}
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

// gpusOn returns the job's GPUs on a node, in the form of SLURM_JOB_GPUS.
func (c controller) gpusOn(node string) (string, error) {
	output, err := c.run("scontrol", "--details", "--local", "show", "job", fmt.Sprint(c.job))
	if err != nil {
		return "", fmt.Errorf("scontrol failed: %w", err)
	}
	// A line is like "Nodes=n[1-2] CPU_IDs=0-7 Mem=0 GRES=gpu:a100:2(IDX:0-1),gpu:v100:1(IDX:3)". A user can put
	// such a line into the job's name, but cannot take Slurm's own away. So there must be exactly one.
	var found []string
	for line := range strings.Lines(output) {
		list, _, _ := strings.Cut(strings.TrimSpace(line), " ")
		list, isNodes := strings.CutPrefix(list, "Nodes=")
		if !isNodes {
			continue
		}
		if names, _ := slurmconf.Expand(list); slices.Contains(names, node) {
			_, gres, _ := strings.Cut(line, " GRES=")
			found = append(found, gres)
		}
	}
	if len(found) != 1 {
		return "", fmt.Errorf("scontrol has %d lines for this node", len(found))
	}
	var positions []string
	for entry := range strings.SplitSeq(found[0], ")") {
		name, ranges, _ := strings.Cut(strings.TrimPrefix(entry, ","), "(IDX:")
		if name, _, _ = strings.Cut(name, ":"); name == "gpu" {
			some, _ := slurmconf.Expand("[" + ranges + "]") // "N/A" is none
			positions = append(positions, some...)
		}
	}
	return strings.Join(positions, ","), nil
}

package worker

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"gpu_cmode/cmode"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/slurmcmd"
	"gpu_cmode/internal/slurmconf"
	"gpu_cmode/internal/timed"
)

// controller asks slurmctld about a job. That is only for what the job's prolog has not noted.
type controller struct {
	job uint32
	run func(ctx context.Context, program string, args ...string) (output string, err error)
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
		ctx, stop := timed.Limit(cmode.EarlyControllerTimeout, nil)
		defer stop()
		var err error
		if partition, err = slurm.field(ctx, "%P"); err != nil {
			const format = "the partition's default mode is not set: Slurm skipped the job's prolog, and %w"
			return "", fmt.Errorf(format, err)
		}
	}
	return w.settings.Partitions[partition], nil
}

// controller runs the squeue and scontrol that were installed with slurmstepd. It finds
// slurmstepd as the process that made the channel.
func (w worker) controller(channel socket) controller {
	return controller{w.step.Job, func(ctx context.Context, program string, args ...string) (string, error) {
		peer, err := unix.GetsockoptUcred(int(channel), unix.SOL_SOCKET, unix.SO_PEERCRED)
		if err != nil {
			return "", err
		}
		slurmstepd, err := os.Readlink(fmt.Sprintf("/proc/%d/exe", peer.Pid))
		if err != nil {
			return "", err
		}
		path, err := slurmcmd.Find(slurmstepd, program)
		if err != nil {
			return "", err
		}
		var env []string
		if conf := w.env["SLURM_CONF"]; conf != "" {
			env = []string{"SLURM_CONF=" + conf}
		}
		return slurmcmd.Run(ctx, env, path, args...)
	}}
}

// ask runs a program again and again, until it works or the time is up. The error has
// the words of the last run that ended by itself.
func (c controller) ask(ctx context.Context, program string, args ...string) (string, error) {
	var lastFailure error
	for {
		output, err := c.run(ctx, program, args...)
		if err == nil {
			return output, nil
		}
		if !errors.As(err, new(*exec.ExitError)) {
			return "", cmp.Or(lastFailure, err)
		}
		lastFailure = err
		select {
		case <-ctx.Done():
			return "", err
		case <-time.After(askAgain):
		}
	}
}

// field returns one of squeue's fields. For an array's own id, the answer has a line for each element.
func (c controller) field(ctx context.Context, format string) (string, error) {
	job := fmt.Sprint(c.job)
	output, err := c.ask(ctx, "squeue", "--noheader", "--local", "--jobs="+job, "--format=%A "+format)
	if err != nil {
		return "", err
	}
	for line := range strings.Lines(output) {
		if value, ok := strings.CutPrefix(strings.TrimSpace(line), job+" "); ok {
			return value, nil
		}
	}
	return "", errors.New("squeue does not list the job")
}

// gpusOn returns the job's GPUs on a node, in the form of SLURM_JOB_GPUS.
func (c controller) gpusOn(node string, within time.Duration) (string, error) {
	ctx, stop := timed.Limit(within, nil)
	defer stop()
	// Job 7 may be part of an array or of a heterogeneous job. scontrol then prints all
	// parts for "7", but only one for "7_3" or "7+0".
	id, err := c.field(ctx, "%i")
	if err != nil {
		return "", err
	}
	output, err := c.ask(ctx, "scontrol", "--details", "--local", "show", "job", id)
	if err != nil {
		return "", err
	}
	// A user can put whole lines into the job's name or comment, but cannot take Slurm's own away.
	// So if each of these two occurs once, Slurm has written all that is between them.
	const before, after = "\n   Socks/Node=", "\n   MinCPUsNode="
	eachOccursOnce := strings.Count(output, before) == 1 && strings.Count(output, after) == 1
	if !strings.HasPrefix(output, fmt.Sprintf("JobId=%d ", c.job)) || !eachOccursOnce {
		return "", errors.New("scontrol's answer is not about this job alone")
	}
	_, nodes, _ := strings.Cut(output, before)
	nodes, _, _ = strings.Cut(nodes, after)
	return gpusIn(nodes, node)
}

// gpusIn reads lines like "Nodes=n[1-2] CPU_IDs=0-7 Mem=0 GRES=gpu:a100:2(IDX:0-1),gpu:v100:1(IDX:3)".
func gpusIn(lines, node string) (string, error) {
	var found []string
	for line := range strings.Lines(lines) {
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

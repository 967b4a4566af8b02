// Command bench measures what the plugin costs a job. docs/performance.md explains the cases.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"

	"gpu_cmode/test/internal/cluster"
)

const (
	driverStart = 100 // milliseconds
	plugin      = "required gpu_cmode.so"
	request     = " --gpu_cmode=shared"
	// The kernel moves a process between cgroups sooner if another has just moved. A pause
	// keeps the short cases from gaining by the run before.
	pause = "sleep 0.1"
)

func main() {
	rounds := flag.Int("rounds", 25, "how often to go through all cases")
	flag.Parse()
	if err := run(max(*rounds, 1)); err != nil {
		fmt.Fprintln(os.Stderr, "bench:", err)
		os.Exit(1)
	}
}

type bench struct {
	// slurmd learns of the epilog hook at its start, so a job's end needs a cluster without.
	with, without *cluster.Cluster
	job           string // an allocation of all n1
	timings       []*timing
}

func run(rounds int) (err error) {
	b := &bench{}
	options := cluster.Options{Devices: cluster.Numbered(16)}
	if b.with, err = cluster.Start(options); err != nil {
		return err
	}
	defer b.with.Close()
	options.NoPlugin = true
	if b.without, err = cluster.Start(options); err != nil {
		return err
	}
	defer b.without.Close()
	b.job = b.with.Run("salloc -Q --no-shell -w n1 -n320 --gres gpu:16 && squeue -ho %i").Out
	memory, err := b.workerMemory()
	if err != nil {
		return err
	}
	b.with.N1.Faults(fmt.Sprint("nvmlInit_v2 -1 sleep ", driverStart))
	fmt.Printf("Slurm %s; the driver is a stand-in that takes %d ms to start; %d interleaved rounds\n",
		os.Getenv("TEST_SLURM"), driverStart, rounds)
	if err := b.compare(rounds); err != nil {
		return err
	}
	fmt.Printf("%-52s %7s kB (target: under 20 MB)\n", "the worker's peak memory, 16 GPUs", memory)
	return nil
}

func (b *bench) add(name, plugstack, command string) *timing {
	t := &timing{name: name, cluster: b.with, plugstack: plugstack, command: command, prepare: pause, runs: 2}
	b.timings = append(b.timings, t)
	return t
}

func (b *bench) srun(size string) string { return "srun --overlap --jobid " + b.job + " " + size }

// step returns a step's timing without the plugin, and with a request.
func (b *bench) step(size string) (bare, asked *timing) {
	return b.add("srun "+size+", no plugin", "", b.srun(size)+" true"),
		b.add("srun "+size+", a request", plugin, b.srun(size)+request+" true")
}

func (b *bench) jobEnd(name string, c *cluster.Cluster, plugstack string) *timing {
	c.Command("end-job", "#!/bin/bash\nscancel -n short; while [ \"$(squeue -hn short)\" ]; do :; done")
	t := b.add("a job's end, "+name, plugstack, "end-job")
	t.cluster, t.prepare = c, "salloc -Q --no-shell -J short -w n2"
	return t
}

func (b *bench) compare(rounds int) error {
	bare1, asked1 := b.step("-n1 --gres gpu:4")
	idle := b.add("srun -n1 --gres gpu:4, no request", plugin, b.srun("-n1 --gres gpu:4")+" true")
	bare1.runs, asked1.runs, idle.runs = 8, 8, 8 // their differences are small beside their spread
	bare32, asked32 := b.step("-n32 --gres gpu:4")
	bare320, asked320 := b.step("-n320 --gres gpu:4")
	bareWide, askedWide := b.step("-n32 --gres gpu:16")
	bare4, asked4 := b.step("-n4 --gpus-per-task=1")
	bare16, asked16 := b.step("-n16 --gpus-per-task=1")
	const sbatch = "sbatch --test-only --gres gpu:1 --wrap true"
	bareSubmit := b.add("sbatch, no plugin", "", sbatch)
	idleSubmit, askedSubmit := b.add("sbatch, no request", plugin, sbatch), b.add("sbatch, a request", plugin, sbatch+request)
	bareEnd, end := b.jobEnd("no plugin", b.without, ""), b.jobEnd("no request", b.with, plugin)
	if err := interleave(rounds, b.timings); err != nil {
		return err
	}

	fmt.Printf("\n%-52s %7s %5s   %s\n", "milliseconds", "median", "runs", "quartiles")
	for _, t := range b.timings {
		fmt.Println(t)
	}
	fmt.Println()
	ratio := func(name string, value float64, remark string) { fmt.Printf("%-52s %7.2f (%s)\n", name, value, remark) }
	ratio("no request / no plugin", idle.median()/bare1.median(), "target: 1.10 or less")
	ratio("a request / no plugin + 2 starts, 1 task", asked1.median()/(bare1.median()+2*driverStart), "target: 1.15 or less")
	ratio("a request / no plugin + 2 starts, 32 tasks", asked32.median()/(bare32.median()+2*driverStart), "target: 1.15 or less")
	growth := func(name string, asked, askedMore, bare, bareMore *timing) {
		ratio(name, askedMore.median()/asked.median(), fmt.Sprintf("no plugin: %.2f", bareMore.median()/bare.median()))
	}
	growth("a request, 320 tasks / 32 tasks", asked32, asked320, bare32, bare320)
	growth("a request, 16 GPUs / 4 GPUs", asked32, askedWide, bare32, bareWide)
	growth("a request, 16 / 4 tasks with a GPU each", asked4, asked16, bare4, bare16)
	added := func(name string, t, bare *timing) {
		ratio(name, t.median()/bare.median(), fmt.Sprintf("%+.1f ms", t.median()-bare.median()))
	}
	added("sbatch, no request / no plugin", idleSubmit, bareSubmit)
	added("sbatch, a request / no plugin", askedSubmit, bareSubmit)
	added("a job's end, no request / no plugin", end, bareEnd)
	return nil
}

// workerMemory reads the peak of a worker that is held in its last change.
func (b *bench) workerMemory() (kilobytes string, err error) {
	node := b.with.N1
	node.Faults("nvmlDeviceSetComputeMode 15 hang 0")
	step := b.with.Login.Start("alice", b.srun("-n1 --gres gpu:16")+request+" true")
	if !cluster.Poll(func() bool { return node.Calls("nvmlDeviceSetComputeMode") == 16 }) {
		return "", errors.New("the worker did not reach the last GPU: " + b.with.Logs())
	}
	peak := node.Root("awk '/^VmHWM/ {print $2}' /proc/" + node.Workers()[0] + "/status")
	node.Faults()
	step.Wait()
	return peak.Out, nil
}

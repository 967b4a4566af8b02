// Command bench measures what the plugin costs a job. docs/performance.md explains the cases.
package main

import (
	"errors"
	"flag"
	"fmt"
	"os"
	"time"

	"gpu_cmode/test/internal/cluster"
)

const (
	driverStart = 100 // milliseconds
	plugin      = "required gpu_cmode.so default=exclusive"
	gpuWake     = 1000
	request     = " --gpu_cmode=shared"
	// The kernel moves a process between cgroups sooner if another has just moved, so the
	// cases with targets run both after a pause and right after each other.
	pause, noPause = "sleep 0.1", "true"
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
	// slurmd learns of the prolog and epilog hooks at its start, so a whole job needs a cluster without.
	with, without *cluster.Cluster
	job           string // an allocation of all n1
	timings       []*timing
	reports       []func() // of the cases on other clusters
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
	waiting, err := b.waitingWorker()
	if err != nil {
		return err
	}
	for _, node := range b.with.Nodes() {
		node.Faults(fmt.Sprint("nvmlInit_v2 -1 sleep ", driverStart))
	}
	fmt.Printf("Slurm %s; the driver is a stand-in that takes %d ms to start; %d interleaved rounds\n",
		os.Getenv("TEST_SLURM"), driverStart, rounds)
	for _, options := range []cluster.Options{{}, {NoDeviceCgroup: true, Conf: []string{"PrologFlags="}}} {
		c, err := b.addFourGPUs(options)
		if err != nil {
			return err
		}
		defer c.Close()
	}
	if err := b.compare(rounds); err != nil {
		return err
	}
	fmt.Print(waiting)
	return b.crowds(min(rounds, crowdRounds))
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

func (b *bench) wholeJob(name string, c *cluster.Cluster, plugstack string) *timing {
	c.Command("job", "#!/bin/bash\nsrun -J short -w n2 --gres gpu:1 true; while [ \"$(squeue -hn short)\" ]; do :; done")
	t := b.add("a whole job, "+name, plugstack, "job")
	t.cluster, t.runs = c, 4
	return t
}

func ratio(name string, value float64, remark string) {
	fmt.Printf("%-62s %7.2f (%s)\n", name, value, remark)
}

func target(name string, value, limit float64) {
	verdict := "met"
	if value > limit {
		verdict = "MISSED"
	}
	ratio(name, value, fmt.Sprintf("target: %.2f, %s", limit, verdict))
}

// targets adds the cases that have a target, and returns what reports them.
func (b *bench) targets(manner, prepare string) (report func()) {
	first := len(b.timings)
	bare1, asked1 := b.step("-n1 --gres gpu:4")
	idle := b.add("srun -n1 --gres gpu:4, no request", plugin, b.srun("-n1 --gres gpu:4")+" true")
	slow := b.add("srun -n1 --gres gpu:4 sleep 0.1, no plugin", "", b.srun("-n1 --gres gpu:4")+" sleep 0.1")
	bare1.runs, asked1.runs, idle.runs, slow.runs = 8, 8, 8, 4 // their differences are small beside their spread
	bare32, asked32 := b.step("-n32 --gres gpu:4")
	bare512, asked512 := b.step("-O -n512 --gres gpu:4")
	bare512.runs, asked512.runs = 1, 1
	program := b.srun("-n1 --gres gpu:1")
	bareCold := b.add("a cold GPU, no plugin", "", program+" "+cluster.Q)
	askedCold := b.add("a cold GPU, a request", plugin, program+request+" "+cluster.Q)
	bareCold.wake, askedCold.wake, bareCold.runs, askedCold.runs = gpuWake, gpuWake, 1, 1
	for _, t := range b.timings[first:] {
		t.name, t.prepare = t.name+", "+manner, prepare
		if prepare == noPause {
			t.warmup = 1 // or the first run would follow a pause after all
		}
	}
	return func() {
		target("no request / no plugin, "+manner, idle.median()/bare1.median(), 1.10)
		target("a request / the floor, 1 task, "+manner, asked1.median()/(bare1.median()+driverStart), 1.15)
		ratio("  no plugin, a task that sleeps as long / the floor", slow.median()/(bare1.median()+driverStart), "what any step of that length pays")
		target("a request / the floor, 32 tasks, "+manner, asked32.median()/(bare32.median()+driverStart), 1.05)
		target("a request / the floor, 512 tasks, "+manner, asked512.median()/(bare512.median()+driverStart), 1.10)
		target("a request / the floor, a cold GPU, "+manner, askedCold.median()/(bareCold.median()+driverStart), 1.05)
	}
}

func (b *bench) compare(rounds int) error {
	paused, unpaused := b.targets("after a pause", pause), b.targets("no pause", noPause)
	bare32, asked32 := b.step("-n32 --gres gpu:16")
	bare320, asked320 := b.step("-n320 --gres gpu:16")
	bare4, asked4 := b.step("-n4 --gpus-per-task=1")
	bare16, asked16 := b.step("-n16 --gpus-per-task=1")
	// srun keeps the short file, since its own reading would drown the plugin's.
	withNodes := func(lines int) *timing {
		t := b.add(fmt.Sprintf("a request, %d node lines in slurm.conf", lines), plugin,
			"env SLURM_CONF=/etc/slurm/usual.conf "+b.srun("-n1 --gres gpu:4")+request+" true")
		t.nodeLines, t.runs = lines, 1
		return t
	}
	large, tenTimes := withNodes(5000), withNodes(50000)
	const allow = plugin + " allow=exclusive,mps"
	exclusive := b.add("srun -n1 --gres gpu:1, exclusive", allow, b.srun("-n1 --gres gpu:1 --gpu_cmode=exclusive true"))
	mps := b.add("srun -n1 --gres gpu:1, mps", allow, b.srun("-n1 --gres gpu:1 --gpu_cmode=mps true"))
	// This step has a job of its own, in which the script holds a daemon all the time.
	b.with.Plugstack(allow)
	holder := b.with.Run("sbatch --parsable -w n2 --gres gpu:1 --gpu_cmode=mps --wrap 'sleep 1d'").Out
	if !cluster.Poll(func() bool { return b.with.N2.Daemons() != nil }) {
		return errors.New("the step that holds a daemon did not start: " + b.with.Logs())
	}
	joins := b.add("srun -n1 --gres gpu:1, mps, joining a daemon", allow, "srun --overlap --jobid "+holder+" -n1 --gres gpu:1 --gpu_cmode=mps true")
	const sbatch = "sbatch --test-only --gres gpu:1 --wrap true"
	bareSubmit := b.add("sbatch, no plugin", "", sbatch)
	idleSubmit, askedSubmit := b.add("sbatch, no request", plugin, sbatch), b.add("sbatch, a request", plugin, sbatch+request)
	bareJob, job := b.wholeJob("no plugin", b.without, ""), b.wholeJob("no request", b.with, plugin)
	if err := interleave(rounds, b.timings); err != nil {
		return err
	}

	fmt.Printf("\n%-62s %7s %5s   %s\n", "milliseconds", "median", "runs", "quartiles")
	for _, t := range b.timings {
		fmt.Println(t)
	}
	fmt.Println("\nThe floor is no plugin plus one start of the driver.")
	paused()
	unpaused()
	for _, report := range b.reports {
		report()
	}
	growth := func(name string, asked, askedMore, bare, bareMore *timing) {
		ratio(name, askedMore.median()/asked.median(), fmt.Sprintf("no plugin: %.2f", bareMore.median()/bare.median()))
	}
	growth("a request, 320 tasks / 32 tasks", asked32, asked320, bare32, bare320)
	growth("a request, 16 / 4 tasks with a GPU each", asked4, asked16, bare4, bare16)
	target("a request, 50,000 / 5,000 node lines", tenTimes.median()/large.median(), 10)
	added := func(name string, t, bare *timing, remark string) {
		ratio(name, t.median()/bare.median(), fmt.Sprintf("%+.1f ms%s", t.median()-bare.median(), remark))
	}
	added("mps / exclusive", mps, exclusive, "; target: under 50")
	added("mps, joining a daemon / exclusive", joins, exclusive, "")
	added("sbatch, no request / no plugin", idleSubmit, bareSubmit, "")
	added("sbatch, a request / no plugin", askedSubmit, bareSubmit, "")
	added("a whole job, no request / no plugin", job, bareJob, "")
	return nil
}

// waitingWorker measures the worker of a step that has 16 GPUs, while the step runs.
func (b *bench) waitingWorker() (report string, err error) {
	node := b.with.N1
	step := b.with.Login.Start("alice", b.srun("-n1 --gres gpu:16")+request+" hold bench")
	if !cluster.Poll(func() bool { _, err := os.Stat(b.with.Home("bench.up")); return err == nil }) {
		return "", errors.New("the step did not start: " + b.with.Logs())
	}
	time.Sleep(time.Second)
	result := node.Root("cd /proc/" + node.Workers()[0] + `
		cpu() { cat task/*/schedstat | awk '{ns += $1} END {print ns}'; }
		before=$(cpu); sleep 10
		printf '%-62s %7s kB (target: under 10 MB)\n' "the waiting worker's resident memory" $(awk '/^VmRSS/ {print $2}' status)
		printf '%-62s %7s us (target: none)\n' "its CPU time in 10 s" $((($(cpu) - before) / 1000))`)
	b.with.Run("touch bench.go")
	step.Wait()
	return result.Out + "\n", nil
}

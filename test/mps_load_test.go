package test

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

func TestCrowdOfMPSStepsRunsWithoutAMessage(t *testing.T) {
	r := rig.Alone(t, cluster.Options{Plugin: fmt.Sprint(allowMPS, " timeout=", 30*cluster.Slowness()), Lookout: true})
	r.N1.Faults("nvmlInit_v2 -1 sleep 100", "nvmlDeviceGetComputeMode -1 sleep 5")
	count := max(100/cluster.Slowness(), 20)
	// First each step ends at once, so that daemons start and stop. Then all hold one, and end together.
	for _, then := range []string{"true", fmt.Sprint("[ $(wc -l <have) != ", count, " ] || touch all.go; hold all")} {
		r.Write("task", "#!/bin/bash\necho get_server_list | nvidia-cuda-mps-control && echo answered; echo >>have; "+then)
		out := r.OK(fmt.Sprint("rm -f have; salloc -Q -w n1 --gres gpu:1 bash -c 'for _ in $(seq ", count, "); do ",
			"srun -Q --overlap --gpu_cmode=mps ./task || touch all.go & done; wait'"))
		assert.Equal(t, count, strings.Count(out, "answered"))
	}
	assert.NotRegexp(t, "gpu_cmode: .*(cannot|has died|leaving)", r.N1.Log())
}

func TestPromiseSuspensionDoesNotCountForStepsThatWaitForAnMPSDaemon(t *testing.T) {
	forEach(t, "linuxproc cgroup", func(t *testing.T, r *rig.Rig) {
		limit := time.Duration(4+3*cluster.Slowness()) * time.Second // Slurm takes 2 s to suspend
		r.Plugstack("required gpu_cmode.so " + allowMPS + " timeout=" + limit.String())
		r.Write("together", together)
		for name, c := range map[string]struct {
			hang    func()
			reached func() bool
		}{
			"driver": {func() { r.N1.Faults("nvmlInit_v2 -1 hang 0") }, func() bool { return len(r.N1.Workers("step")) == 3 }},
			"daemon": {func() { r.N1.MPSFault("hang") }, func() bool { return len(r.N1.Workers("child")) == 3 }},
		} {
			job := allocate(r, "-w n1 --gres gpu:1")
			c.hang()
			steps := r.Login.Start("alice", "for _ in 1 2 3; do srun -Q --overlap --gpu_cmode=mps --jobid "+job+" cuda-app ./together 3 & done; wait")
			r.Until("three steps wait for the "+name, c.reached)
			time.Sleep(time.Duration(cluster.Slowness()) * 200 * time.Millisecond) // Slurm suspends a step once it is up
			r.Admin(r.Login, "scontrol suspend "+job)
			time.Sleep(3 * time.Second)
			r.N1.Faults()
			time.Sleep(limit)
			r.N1.MPSFault("")
			r.Admin(r.Login, "scontrol resume "+job)
			result := steps.Wait()
			require.Empty(t, rig.Messages(result.Err), name)
			assertServed(t, result.Out, "n1-0 n1-0 n1-0", 1)
			r.OK("scancel " + job)
			r.AllEnded()
		}
	})
}

func TestPromiseStepThatHangsInTheDriverKeepsNoMPSDaemonAlive(t *testing.T) {
	r := rig.Usual(t)
	r.Plugstack("required gpu_cmode.so " + allowMPS + " timeout=3600")
	job := allocate(r, "-w n1 --gres gpu:1")
	srun := "srun --overlap --gpu_cmode=mps --jobid " + job + " "
	holder := r.Hold("alice", "a", srun+"hold a")
	r.N1.Faults("nvmlDeviceGetComputeMode 0 hang 0")
	calls := r.N1.Calls("nvmlDeviceGetComputeMode")
	joiner := r.Login.Start("alice", srun+"cuda-app")
	r.Until("the second step hangs", func() bool { return r.N1.Calls("nvmlDeviceGetComputeMode") > calls })
	r.Continue("a")
	r.Until("the daemon has gone", func() bool { return r.N1.Daemons() == nil })
	r.N1.Faults()
	assert.Empty(t, holder.Finish().Err)
	assertServed(t, joiner.Wait().Out, "n1-0", 1)
	r.OK("scancel " + job)
}

func TestPromiseNoMPSDaemonStartsAfterItsStepsRelease(t *testing.T) {
	forEach(t, "linuxproc cgroup", func(t *testing.T, r *rig.Rig) {
		r.Plugstack("required gpu_cmode.so " + allowMPS + " timeout=3600 default=exclusive") // with a default, each release asks the driver
		job := allocate(r, "-w n1 --gres gpu:1")
		// Like a slow file system, a FIFO keeps the helper waiting until the test opens it.
		for step, end := range []func(id string){
			func(id string) { r.OK("scancel -s INT " + id) },
			func(string) { r.Admin(r.N1, "pkill -9 -x gpu_cmode") },
			func(id string) { r.OK("scancel " + id) },
		} {
			fifo := fmt.Sprint("logs/mps.", job, ".", step, ".n1.nvidia0/control.log")
			r.OK("mkdir -p $(dirname " + fifo + "); mkfifo " + fifo)
			r.Login.Start("alice", "CUDA_MPS_LOG_DIRECTORY=logs srun --overlap --gpu_cmode=mps --jobid "+job+" true")
			r.Until("the helper waits for the directory", func() bool { return r.N1.Root("pgrep -f '[m]kdir -p'").Code == 0 })
			r.N1.Faults("* -1 hang 0")
			calls := r.N1.Calls("")
			end(fmt.Sprint(job, ".", step))
			r.Until("the release is past the daemon, and at the driver", func() bool { return r.N1.Calls("") > calls })
			r.OK("exec 3<>" + fifo + "; sleep " + fmt.Sprint(cluster.Slowness()))
			r.N1.Faults()
			r.Until("the step is released", func() bool { return r.N1.Workers() == nil })
			require.Empty(t, r.N1.Traces(), step)
		}
		r.OK("scancel " + job)
	})
}

func TestMPSDaemonHasTheJobsCPUsAndNoOthers(t *testing.T) {
	r := rig.Own(t, cluster.Options{Plugin: allowMPS, CPUs: 2, Conf: []string{"TaskPlugin=task/affinity,task/cgroup"}})
	cpus := func(pid string) string { return r.Admin(r.N1, "taskset -pc "+pid+" | cut -d' ' -f6") }
	look := func(name, submit string) (task, daemon string) {
		job := r.Hold("alice", name, submit+" --cpu-bind=cores --gpu_cmode=mps bash -c 'echo $$ >task; cuda-app hold "+name+"'")
		defer job.Finish()
		assert.Equal(t, cpus(r.N1.Daemons()[0]), cpus("$(pgrep -f 'mps-[s]erver$')"))
		return cpus(r.Read("task")), cpus(r.N1.Daemons()[0])
	}
	task, daemon := look("a", "salloc -w n1 -n2 --gres gpu:1 srun -n1 --exact")
	assert.NotEqual(t, task, daemon)
	assert.Contains(t, daemon, task)

	other := r.Hold("bob", "other", "srun -w n1 -n1 hold other")
	task, daemon = look("b", "srun -w n1 -n1 --gres gpu:1")
	assert.Equal(t, task, daemon)
	other.Finish()
}

func TestPromiseMPSDaemonFindsItsCgroupsWhereverTheyAreMounted(t *testing.T) {
	t.Parallel()
	for name, prepare := range map[string]string{
		"elsewhere": "mount --move /sys/fs/cgroup /cg",
		"a branch": `mount -t tmpfs none /cg; cd /sys/fs/cgroup; for c in *; do
			mkdir $c/branch /cg/$c; echo 1 >$c/branch/cgroup.procs; mount --bind $c/branch /cg/$c; done; cd /; umount -l /sys/fs/cgroup`,
	} {
		t.Run(name, func(t *testing.T) {
			if name == "a branch" && cluster.CgroupV2() {
				t.Skip("it needs cgroup v1")
			}
			r := rig.Own(t, cluster.Options{Plugin: allowMPS, CgroupConf: "CgroupMountpoint=/cg\n", Prepare: "set -e; mkdir /cg; " + prepare})
			const leaves = "find /cg -name 'gpu_cmode.*' | wc -l"
			job := r.Hold("alice", "a", "srun -w n1 --gres gpu:1 --gpu_cmode=mps cuda-app hold a")
			assert.Equal(t, "1", r.Admin(r.N1, leaves))
			agree(t, r, healthy)
			assertServed(t, job.Finish().Out, "n1-0", 1)
			assert.Equal(t, "0", r.Admin(r.N1, leaves))
		})
	}
}

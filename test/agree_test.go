package test

import (
	"cmp"
	"encoding/json"
	"fmt"
	"regexp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

// health is a row of the table in docs/operating.md, for /dev/nvidia0 of n1.
type health int

const (
	healthy  health = iota
	ownFault        // the job that has the GPU has broken only itself
	inTheWay        // something that no job holds keeps the next job from it
)

// agree fails unless check, status and the next job all show that state.
func agree(t *testing.T, r *rig.Rig, want health) {
	t.Helper()
	r.Settled()
	check, status := r.N1.Root("gpu-cmode check --node-only"), r.N1.Root("gpu-cmode status --json")
	check.Err = regexp.MustCompile(`.*: under optional, .*\n?`).ReplaceAllString(check.Err, "")
	var report struct{ GPUs []struct{ OK bool } }
	ok := json.Unmarshal([]byte(status.Out), &report) == nil && status.Code == 0
	for _, gpu := range report.GPUs {
		ok = ok && gpu.OK
	}
	assert.Equal(t, want == healthy, ok, "status: %s", status)
	assert.Equal(t, map[health]int{inTheWay: 1}[want], check.Code, "check: %s", check)
	assert.Equal(t, want == healthy, check.Err == "", "check: %s", check)

	job := r.Try("srun -Q -w n1 --gres gpu:1 --gpu_cmode=shared bash -c 'echo $SLURM_STEP_GPUS $($Q) $(cuda-app | grep -o direct)'")
	switch want {
	case healthy:
		assert.Regexp(t, `^\d `+shared+` direct$`, job.Out, job)
		assert.Empty(t, job.Err)
	case ownFault:
		assert.Equal(t, cluster.Result{Out: "1 " + shared + " direct"}, job)
	case inTheWay:
		assert.Empty(t, job.Out, job)
		assert.NotEmpty(t, rig.Messages(job.Err), job)
	}
	r.Settled()
}

func TestCheckStatusAndTheNextJobAgreeAfterEachFaultOfTheNode(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct{ harm, cure string }{
		"no library":      {"rm /usr/lib/libnvidia-ml.so.1", "cp /kit/libnvidia-ml.so.1 /usr/lib"},
		"an old library":  {"cp /kit/incomplete.so /usr/lib/libnvidia-ml.so.1", "cp /kit/libnvidia-ml.so.1 /usr/lib"},
		"no driver":       {harm: "echo nvmlInit_v2 -1 error 9 >/driver/faults"},
		"a lost GPU":      {harm: "echo '* 0 error 15' >/driver/faults"},
		"a missing GPU":   {harm: "sed -i 1d /driver/gpus"},
		"a bad record":    {"echo '{' >/run/gpu_cmode/gpu0", "rm /run/gpu_cmode/gpu0"},
		"an open folder":  {"chmod 777 /run/gpu_cmode", "chmod 700 /run/gpu_cmode"},
		"no room in /run": {"! cat /dev/zero >/run/full", "rm /run/full"},
	} {
		t.Run(name, func(t *testing.T) {
			r := rig.Usual(t)
			r.OK("srun -w n1 --gres gpu:1 --gpu_cmode=shared true")
			r.AllEnded()
			r.Admin(r.N1, c.harm)
			agree(t, r, inTheWay)
			r.N1.ResetDriver()
			r.Admin(r.N1, cmp.Or(c.cure, "true"))
			agree(t, r, healthy)
		})
	}
}

func TestCheckWarnsAndStatusIsNotOKForAJobThatHasBrokenItsDaemon(t *testing.T) {
	forEach(t, "cgroup job_container", func(t *testing.T, r *rig.Rig) {
		withMPS(r)
		for name, harm := range map[string]string{
			"dead":    "kill -9 $daemon",
			"stopped": "kill -STOP $daemon",
			"logout":  "nsenter -t $daemon -m find /dev/shm -user alice -delete", // as logind does under RemoveIPC=yes
		} {
			job := r.Hold("alice", name, "srun -w n1 --gres gpu:1 --gpu_cmode=mps cuda-app hold "+name)
			agree(t, r, healthy)
			r.Admin(r.N1, "daemon="+r.N1.Daemons()[0]+"; "+harm)
			agree(t, r, ownFault)
			job.Finish()
			r.AllEnded()
		}
		agree(t, r, healthy)
	})
}

// makeUnkillable keeps a process of n1 from ending, as a driver that hangs would.
func makeUnkillable(r *rig.Rig, pid string) (undo func()) {
	if cluster.CgroupV2() { // whose freezer lets SIGKILL through; a stopped tracer does not
		detach := trace(r, pid, "-e trace=none")
		r.Admin(r.N1, "kill -STOP $(cat /run/tracer)")
		return detach
	}
	state := "/sys/fs/cgroup/freezer" + r.Admin(r.N1, "sed -n 's/.*:freezer://p' /proc/"+pid+"/cgroup") + "/freezer.state"
	r.Admin(r.N1, "echo FROZEN >"+state)
	return func() { r.N1.Root("echo THAWED >" + state) }
}

func TestPromiseDaemonThatOutlivesSIGKILLFailsTheCheckAndDelaysNoOtherJob(t *testing.T) {
	r := rig.Own(t, cluster.Options{Plugin: allowMPS + " timeout=" + (cluster.Patience() / 15).String()})
	job := r.Hold("alice", "a", "srun -w n1 --gres gpu:1 --gpu_cmode=mps cuda-app hold a")
	undo := makeUnkillable(r, r.N1.Daemons()[0])
	defer undo()
	assert.Contains(t, job.Finish().Err, "cannot stop an MPS daemon")
	r.AllEnded()
	agree(t, r, inTheWay)
	assert.Contains(t, r.N1.Root("gpu-cmode check").Err, "/dev/nvidia0: the MPS daemon of job "+job.Job)

	// Each wait for the daemon ends with one of these lines.
	occupant := r.Hold("bob", "b", "srun -w n1 --gres gpu:1 hold b")
	waits := strings.Count(r.N1.Log(), "cannot stop")
	r.Prints("srun -w n1 --gres gpu:1 --gpu_cmode=shared $Q", shared)
	assertServed(t, r.OK("srun -w n1 --gres gpu:1 --gpu_cmode=mps cuda-app"), "n1-1", 1)
	r.OK("srun -w n1 true")
	occupant.Finish()
	r.AllEnded()
	assert.Equal(t, waits, strings.Count(r.N1.Log(), "cannot stop"))

	undo()
	r.Until("the daemon has gone", func() bool { return r.N1.Daemons() == nil })
	agree(t, r, healthy)
}

// repair plays an administrator who, after a failed restore, reloads the driver with other cards.
func repair(t *testing.T, r *rig.Rig, edit string) {
	failRestore(t, r, "error 999")
	r.OK("rm a.up a.go")
	r.N1.Faults()
	r.N1.SetModes("EEEE")
	r.Admin(r.N1, "sed -i '"+edit+"' /driver/gpus")
}

func TestPromiseRecordOfAnotherCardSteersNoChange(t *testing.T) {
	const swap, replace, mig = "1s/n1-0/n1-1/; 2s/n1-1/n1-0/", "1s/n1-0/n1-new/", "1s/0 1$/1 1/"
	forEachFencing(t, cluster.Options{}, func(t *testing.T, r *rig.Rig) {
		for _, c := range []struct{ edit, gpus, modes string }{{swap, "2", "PPEE"}, {swap, "1", "PEEE"}, {replace, "1", "PEEE"}} {
			repair(t, r, c.edit)
			job := r.Hold("alice", "b", "srun -w n1 --gres gpu:"+c.gpus+" --gpu_cmode=prohibited hold b; rm b.up b.go")
			assert.Equal(t, c.modes, r.N1.Modes(), c)
			assert.Empty(t, rig.Messages(job.Finish().Err))
			r.AllEnded()
			r.N1.ResetDriver()
		}
		for _, edit := range []string{replace, mig} {
			repair(t, r, edit)
			assert.Contains(t, r.Admin(r.N1, "gpu-cmode reset"), "/dev/nvidia0: dropping the record of GPU-n1-0")
			assert.Empty(t, r.N1.Traces())
			r.N1.ResetDriver()
		}
		if !r.Options.Unfenced {
			repair(t, r, replace)
			agree(t, r, healthy)
		}
	})
}

func TestPromiseInteractiveStepCannotOverruleANumberedStep(t *testing.T) {
	r := withMPS(rig.Usual(t))
	for asked, cure := range map[string]string{"prohibited": "wait for that step, or ask for the same mode", "mps": "ask for mps"} {
		job := allocate(r, "-w n1 --gres gpu:1")
		srun := "sleep 1; srun --jobid " + job + " --gpu_cmode=" // Slurm takes one interactive step a second
		step := r.Hold("alice", asked, srun+asked+" hold "+asked)
		refusal := r.Refused(srun + "shared --interactive $Q")
		require.Len(t, refusal, 1)
		assert.Contains(t, refusal[0], cure)
		r.Prints(srun+asked+" --interactive printenv SLURM_STEP_GPU_CMODE", asked)
		step.Finish()
		r.Prints(srun+"shared --interactive $Q", shared)
		r.OK("scancel " + job)
		r.AllEnded()
	}
}

func TestCheckFailsWhereRunHasRoomOnlyForASmallJob(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	const job = "srun -w n1 --gres gpu:4 --gpu_cmode=shared true"
	for _, free := range []string{"8K", "24K"} {
		r.Admin(r.N1, "! cat /dev/zero >/run/full; truncate -s -"+free+" /run/full")
		assert.Equal(t, free == "24K", r.N1.Root("gpu-cmode check --node-only").Code == 0, free)
		assert.Equal(t, free == "24K", r.Try(job).Code == 0, free)
		r.AllEnded()
	}
}

func TestHealthCheckDrainsNoNodeWhoseDriverIsOnlySlow(t *testing.T) {
	r := rig.Own(t, cluster.Options{Plugin: "timeout=" + fmt.Sprint(30*cluster.Slowness())})
	r.N1.Faults("nvmlInit_v2 -1 sleep 19000")
	assert.Equal(t, cluster.Result{}, r.N1.Root("env -i SLURMD_NODENAME=n1 /kit/gpu-cmode-health"))
	assert.Equal(t, "idle idle", r.NodeStates())
}

func TestPromiseNoUserCanStopAWorkerThatHasAGPUsLock(t *testing.T) {
	forEach(t, "linuxproc cgroup", func(t *testing.T, r *rig.Rig) {
		job := allocate(r, "-w n1 --gres gpu:1")
		r.N1.Faults("nvmlDeviceSetComputeMode 0 hang 0")
		step := r.Login.Start("alice", "srun --jobid "+job+" --gpu_cmode=shared $Q")
		r.Until("the worker has the lock", func() bool { return r.N1.Calls("nvmlDeviceSetComputeMode") == 1 })
		r.OK("scancel --signal=STOP " + job + ".0")
		time.Sleep(time.Duration(cluster.Slowness()) * time.Second) // nothing shows that a signal has spared it
		r.N1.Faults()
		assert.Zero(t, r.N1.Root("gpu-cmode check --node-only").Code)
		r.OK("scancel --signal=CONT " + job + ".0")
		assert.Equal(t, shared, step.Wait().Out)
		r.OK("scancel " + job)
	})
}

func TestStatusBesideShortMPSStepsFindsNoTrouble(t *testing.T) {
	r := withMPS(rig.Usual(t))
	steps := r.Login.Start("alice", "salloc -Q -w n1 --gres gpu:1 bash -c 'for i in $(seq 30); do srun --gpu_cmode=mps cuda-app; done'; touch over")
	assert.Empty(t, r.Admin(r.N1, "until [ -e over ]; do gpu-cmode status 2>&1 | grep -E 'pid.* (does|has)|outlived'; done; true"))
	assert.Equal(t, 30, strings.Count(steps.Wait().Out, " server "))
}

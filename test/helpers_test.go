package test

import (
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

func lines(each ...string) string { return strings.Join(each, "\n") }

// inCopy runs a command of gpu-cmode after a change to a copy of Slurm's configuration.
func inCopy(host *cluster.Host, change, command string) cluster.Result {
	return host.Root("rm -rf /site; cp -rL /etc/slurm /site; cd /site; " + change + "\nPATH=/site:$PATH SLURM_CONF=/site/slurm.conf gpu-cmode " + command)
}

// submit returns all that a batch job on n1 has printed.
func submit(r *rig.Rig, options string) string { return r.Batch("sbatch -w n1 "+options, "cuda-modes") }

var linear = []string{"SelectType=select/linear", "SelectTypeParameters="}

const ordinary = "--gres gpu:1 --gpu_cmode=shared"

// faultRig is a cluster whose plugin is listed as required or as optional.
type faultRig struct {
	*rig.Rig
	t       *testing.T
	keyword string
}

func (r faultRig) args(args string) { r.Plugstack(r.keyword + " gpu_cmode.so " + args) }

func underBothKeywords(t *testing.T, test func(t *testing.T, r faultRig)) {
	t.Parallel()
	for _, keyword := range []string{"required", "optional"} {
		t.Run(keyword, func(t *testing.T) {
			r := faultRig{rig.Usual(t), t, keyword}
			r.args("")
			test(t, r)
		})
	}
}

// allFail checks that no task of a step, and no batch script, runs, and that each says why.
func (r faultRig) allFail(message string) {
	r.t.Helper()
	assert.Equal(r.t, slices.Repeat([]string{message}, 3), r.Refused("srun -w n1 -n3 --gres gpu:2 --gpu_cmode=shared echo ran"))
	assert.Equal(r.t, "EEEE", r.N1.Modes())
	out := r.Batch("sbatch -w n1 --gres gpu:2 --gpu_cmode=shared", "echo ran")
	assert.Equal(r.t, []string{message}, rig.Messages(out))
	assert.NotContains(r.t, out, "ran")
	r.Prints("srun -w n1 --gres gpu:2 echo ran", "ran")
}

// repairDriver takes the driver's faults away. A node remembers that a GPU has refused a change, until a reset finds that it works.
func repairDriver(r *rig.Rig) {
	r.AllEnded()
	for _, node := range r.Nodes() {
		node.Faults()
		r.Admin(node, "gpu-cmode reset")
	}
}

// timeout is short, but ample for a driver that answers.
var timeout = (cluster.Timeout() / 30).String()

// failRestore ends a job whose GPU 0 then stays prohibited, and returns the job's id.
func failRestore(t *testing.T, r *rig.Rig, fault string) string {
	job := r.Hold("alice", "a", "srun -w n1 --gres gpu:2 --gpu_cmode=prohibited hold a")
	r.N1.Faults("nvmlDeviceSetComputeMode 0 " + fault)
	result := job.Finish()
	require.Zero(t, result.Code)
	require.Contains(t, result.Err, "gpu_cmode: n1: cannot restore /dev/nvidia0 to exclusive: ")
	r.Ended(job.Job)
	require.Equal(t, "PEEE", r.N1.Modes())
	return job.Job
}

func needSlurm(t *testing.T, version int, feature string) {
	if cluster.Available() == nil && cluster.Slurm() < version {
		t.Skipf("%s needs Slurm %d.%02d", feature, version/100, version%100)
	}
}

func needDelayedCgroupConf(t *testing.T) {
	if cluster.Available() == nil && !cluster.DelaysCgroupConf() {
		t.Skip("this Slurm follows a change of cgroup.conf at once")
	}
}

// modesBecome waits, since a job does not wait for the extern steps of its other nodes.
func modesBecome(r *rig.Rig, n1, n2 string) {
	r.Until("the modes are "+n1+" "+n2, func() bool { return r.N1.Modes() == n1 && r.N2.Modes() == n2 })
}

// fewSeconds is far more than a step takes to end, and far less than any of Slurm's limits.
func fewSeconds() time.Duration { return time.Duration(8+4*cluster.Slowness()) * time.Second }

// allocate returns the id of a job that has no script and no interactive step.
func allocate(r *rig.Rig, options string) string {
	return r.OK("salloc -Q --no-shell -J allocation " + options + " && squeue -h -t R -n allocation -o %i | sort -n | tail -n 1")
}

func forEachProctrack(t *testing.T, test func(t *testing.T, r *rig.Rig)) {
	t.Parallel()
	t.Run("linuxproc", func(t *testing.T) { test(t, rig.Own(t, linuxproc)) })
	t.Run("cgroup", func(t *testing.T) { test(t, rig.Usual(t)) })
}

// holdScript starts a batch job that holds GPU 0 shared, with an inner step that holds it prohibited.
func holdScript(t *testing.T, r *rig.Rig, options string) (job string) {
	job = r.OK("sbatch --parsable -w n1 --gres gpu:1 --gpu_cmode=shared " + options + " --wrap 'srun --gpu_cmode=prohibited hold a'")
	r.Reached("a")
	require.Regexp(t, "^PE+$", r.N1.Modes())
	return job
}

// requeue ends a job's run, calls between, and lets the job run again.
func requeue(r *rig.Rig, job string, between func()) {
	r.OK("scontrol requeuehold " + job)
	r.Until("the job is pending", func() bool { return r.Run("squeue -ho %t").Out == "PD" })
	between()
	time.Sleep(2 * time.Second) // Slurm rejects a credential from the second of its revocation
	r.Admin(r.Login, "scontrol update job="+job+" StartTime=now && scontrol release "+job)
}

var slurmsDefaults = cluster.Options{Conf: noContain.Conf, NoDeviceCgroup: true, Lookout: true}

// watchQuestions makes a node's squeue and scontrol run a line of sh first. It returns how often they have run.
func watchQuestions(r *rig.Rig, node *cluster.Host, first string) (count func() int) {
	r.Admin(node, `mkdir /real; for name in squeue scontrol; do path=$(realpath /usr/bin/$name); mv $path /real/$name
		printf '#!/bin/sh\necho >>/asked\n%s\nexec /real/%s "$@"\n' '`+first+`' $name >$path; chmod +x $path; done`)
	return func() int {
		asked, _ := os.ReadFile(node.Path("/asked"))
		return len(asked)
	}
}

// kill ends processes of a node, and waits until they have gone.
func kill(r *rig.Rig, pids ...string) {
	r.Admin(r.N1, "set -e; kill -9 "+strings.Join(pids, " ")+"; for pid in "+strings.Join(pids, " ")+
		"; do while grep -qs . /proc/$pid/cmdline; do sleep 0.05; done; done")
}

// stepd returns the process id of a step's slurmstepd on n1.
func stepd(r *rig.Rig, step string) string {
	return r.Admin(r.N1, `pgrep -of '^slurmstepd: .`+step+`.$'`)
}

func withAndWithoutDeviceCgroup(t *testing.T, options cluster.Options, test func(t *testing.T, r *rig.Rig)) {
	t.Parallel()
	t.Run("device cgroup", func(t *testing.T) { test(t, rig.Own(t, options)) })
	t.Run("no device cgroup", func(t *testing.T) {
		options := options
		options.NoDeviceCgroup = true
		test(t, rig.Own(t, options))
	})
}

// changes returns the GPUs that slurmd's log shows were put into a mode, with repeats.
func changes(node *cluster.Host, mode string) (uuids []string) {
	for _, message := range rig.Messages(node.Log()) {
		if _, gpu, ok := strings.Cut(message, ": GPU-"); ok && strings.HasSuffix(message, "-> "+mode) {
			uuids = append(uuids, "GPU-"+strings.Fields(gpu)[0])
		}
	}
	return uuids
}

func sharing(kind string) cluster.Options {
	return cluster.Options{
		Gres:     "gpu:a:4," + kind + ":400",
		GresConf: "Name=gpu Type=a File=/dev/nvidia[0-3]\nName=" + kind + " Count=400",
		Conf:     []string{"GresTypes=gpu," + kind},
	}
}

func untypedShards() cluster.Options {
	options := sharing("shard")
	options.Gres, options.GresConf = "gpu:4,shard:400", strings.Replace(options.GresConf, " Type=a", "", 1)
	return options
}

package test

import (
	"cmp"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

func TestAdviceOnDeviceOrderWorksBesideATaskProlog(t *testing.T) {
	r := rig.Own(t, cluster.Options{
		NoDeviceCgroup: true, Prepare: "touch /driver/fast.3", Conf: []string{"TaskProlog=/cluster/bin/order"},
		Commands: map[string]string{"order": "#!/bin/sh\necho export CUDA_DEVICE_ORDER=PCI_BUS_ID"},
	})
	const job = "srun " + ordinary + " cuda-modes -v"
	assert.Contains(t, lines(r.Refused(job)...), "export CUDA_DEVICE_ORDER=PCI_BUS_ID before you submit")
	r.Prints("export CUDA_DEVICE_ORDER=PCI_BUS_ID; "+job, "direct GPU-n1-0=shared")
}

func TestAdviceWhenTheControllerCannotBeAskedWorks(t *testing.T) {
	options := slurmsDefaults
	options.Conf = []string{"PrologFlags=", "MessageTimeout=" + strings.TrimSuffix((3*time.Duration(cluster.Slowness())*time.Second).String(), "s")}
	r := rig.Own(t, options)
	const cpuJob = "SLURM_GPU_CMODE=shared srun -w n1 echo ran"
	watchQuestions(r, r.N1, "[ ! -e /down ] || { echo slurm_load_jobs error: Socket timed out >&2; exit 1; }")
	r.Admin(r.N1, "touch /down")
	refusal := lines(r.Refused(cpuJob)...)
	assert.Regexp(t, `squeue says "slurm_load_jobs error: Socket timed out".*: try again when the controller answers, or ask for no mode$`, refusal)
	assert.NotContains(t, refusal, "--gres")
	r.Prints("srun -w n1 echo ran", "ran")
	r.Admin(r.N1, "rm /down")
	r.Prints(cpuJob, "ran")

	r.Admin(r.N1, "rm $(realpath /usr/bin/squeue)")
	assert.Contains(t, lines(r.Refused(cpuJob)...), "have the site install Slurm's client commands on the node")
	r.Admin(r.N1, "cp /real/squeue /usr/local/bin")
	r.Prints(cpuJob, "ran")

	assert.Contains(t, lines(r.Refused("srun -w n1 --gpu_cmode=shared echo ran")...), "add --gres, as in --gres=gpu:1, or ask for no mode")
}

func TestCheckFailsAsAJobDoesAndTheAdviceForTheSiteWorks(t *testing.T) {
	t.Parallel()
	const constrainDevices = "set TaskPlugin=task/cgroup, and ConstrainDevices=yes in cgroup.conf"
	const vfio = "mkdir /dev/vfio; for n in 0 1 2 3; do mknod /dev/vfio/$n c 61 $n; done; rm /dev/nvidia? /driver/gpus"
	withDeviceCgroup := func(o *cluster.Options) { o.NoDeviceCgroup = false }
	usualGres := func(o *cluster.Options) { o.Gres, o.GresConf = "", "" }
	for name, c := range map[string]struct {
		site                cluster.Options
		job, says           string
		advice              func(*cluster.Options)
		afterwards, printed string // the job afterwards, if it is another, and what it prints, if not that it is shared
	}{
		"two models":     {site: cluster.Options{NoDeviceCgroup: true, Prepare: "touch /driver/fast.3"}, says: constrainDevices, advice: withDeviceCgroup},
		"MIG":            {site: cluster.Options{NoDeviceCgroup: true, MIG: []int{3}}, says: constrainDevices, advice: withDeviceCgroup},
		"a display card": {site: cluster.Options{NoDeviceCgroup: true, Gres: "gpu:3", GresConf: "Name=gpu File=/dev/nvidia[1-3]"}, says: constrainDevices, advice: withDeviceCgroup},
		"no_consume":     {site: cluster.Options{Gres: "gpu:no_consume:4"}, says: "take no_consume out of Gres=", advice: usualGres},
		"Gres= counts too few": {
			site: cluster.Options{Gres: "gpu:3", GresConf: "Name=gpu File=/dev/nvidia[0-3]"}, says: "Gres= must count them", advice: usualGres,
		},
		"select/linear": {
			site: cluster.Options{NoDeviceCgroup: true, Conf: linear}, says: "set SelectType=select/cons_tres",
			advice: func(o *cluster.Options) { o.Conf = nil },
		},
		"a GRES of another name": {
			site: cluster.Options{Gres: "rtx4090:4", GresConf: "Name=rtx4090 File=/dev/nvidia[0-3]", Conf: []string{"GresTypes=rtx4090"}},
			job:  "--gres rtx4090:1 --gpu_cmode=shared", says: "write Name=gpu Type=rtx4090 in gres.conf", afterwards: "--gres gpu:rtx4090:1 --gpu_cmode=shared",
			advice: func(o *cluster.Options) {
				o.Gres, o.GresConf, o.Conf = "gpu:rtx4090:4", "Name=gpu Type=rtx4090 File=/dev/nvidia[0-3]", nil
			},
		},
		"cards bound to vfio": {
			site: cluster.Options{GresConf: "Name=gpu File=/dev/vfio/[0-3]", Prepare: vfio, Plugin: "partition_default=shared:Viz"},
			job:  "--gres gpu:1 -p Viz", says: "keep the node out with node_allow=none:NODE", printed: "modes",
			advice: func(o *cluster.Options) { o.Plugin += " node_allow=none:n1" },
		},
		"gres/mps": {
			site: cluster.Options{Gres: sharing("mps").Gres, GresConf: sharing("mps").GresConf, Conf: sharing("mps").Conf, Plugin: allowMPS},
			job:  "--gres gpu:1 --gpu_cmode=mps", says: "take mps out of this node's modes with node_allow=", afterwards: ordinary,
			advice: func(o *cluster.Options) { o.Plugin += " node_allow=shared,exclusive:n1" },
		},
	} {
		job := cmp.Or(c.job, ordinary)
		t.Run(name, func(t *testing.T) {
			r := rig.Own(t, c.site)
			assert.Contains(t, submit(r, job), "gpu_cmode: n1: cannot set ")
			check := r.N1.Root("gpu-cmode check")
			assert.Equal(t, 1, check.Code)
			assert.Regexp(t, `(?m)^n1 refuses a request for \w+: .+: .*`+c.says, lines(rig.Messages(check.Err)...))
			assert.Zero(t, r.N1.Root("gpu-cmode check --node-only").Code, "it drains no node")
		})
		t.Run(name+", after the advice is followed", func(t *testing.T) {
			site := c.site
			c.advice(&site)
			r := rig.Own(t, site)
			assert.Equal(t, cmp.Or(c.printed, "modes shared"), submit(r, cmp.Or(c.afterwards, job)))
			assert.Zero(t, r.N1.Root("gpu-cmode check").Code)
		})
	}
}

func TestEachPieceOfAdviceForAUserWorks(t *testing.T) {
	t.Parallel()
	const models, uuid = "touch /driver/fast.3", " --export=ALL,CUDA_VISIBLE_DEVICES=GPU-n1-3"
	for name, c := range map[string]struct {
		site                       cluster.Options
		job, says, afterwards, got string
	}{
		"no GPU":  {cluster.Options{NoDeviceCgroup: true}, "--gpu_cmode=shared", "add --gres, as in --gres=gpu:1", ordinary, "modes shared"},
		"a shard": {sharing("shard"), "--gres shard:1 --gpu_cmode=shared", "ask for a whole GPU", ordinary, "modes shared"},
		"MIG":     {cluster.Options{MIG: []int{0}}, "--gres gpu:1 --gpu_cmode=prohibited", "ask for shared", ordinary, "modes shared"},
		"two models": {
			cluster.Options{NoDeviceCgroup: true, Prepare: models}, ordinary, "export CUDA_DEVICE_ORDER=PCI_BUS_ID",
			ordinary + " --export=ALL,CUDA_DEVICE_ORDER=PCI_BUS_ID", "modes shared",
		},
		"another GPU's UUID": {
			cluster.Options{NoDeviceCgroup: true, GresConf: "Name=gpu File=/dev/nvidia[0-3] Flags=no_gpu_env"}, ordinary + uuid, "ask for all of the node's GPUs",
			"--gres gpu:4 --gpu_cmode=shared" + uuid, "modes shared",
		},
		"two vendors": {
			cluster.Options{NoDeviceCgroup: true, Gres: "gpu:5", GresConf: "Name=gpu File=/dev/nvidia[0-3]\nName=gpu File=/dev/kfd", Prepare: "mknod -m 666 /dev/kfd c 62 0"},
			ordinary, "ask for all of the node's GPUs", "--gres gpu:5 --gpu_cmode=shared", "modes shared shared shared shared",
		},
		"select/linear": {
			cluster.Options{NoDeviceCgroup: true, Conf: linear}, "--gres gpu:1 --export=ALL,SLURM_GPU_CMODE=shared",
			"so it stays exclusive: ask for no mode", "--gres gpu:1", "modes exclusive exclusive exclusive exclusive",
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := rig.Own(t, c.site)
			assert.Contains(t, submit(r, c.job), c.says)
			assert.Equal(t, c.got, submit(r, c.afterwards))
		})
	}
}

package test

import (
	"cmp"
	"testing"

	"github.com/stretchr/testify/assert"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

// submit returns all that a batch job on n1 has printed.
func submit(r *rig.Rig, options string) string { return r.Batch("sbatch -w n1 "+options, "cuda-modes") }

var linear = []string{"SelectType=select/linear", "SelectTypeParameters="}

const ordinary = "--gres gpu:1 --gpu_cmode=shared"

func TestCheckFailsAsAJobDoesAndTheSitesCureWorks(t *testing.T) {
	t.Parallel()
	const fence = "set TaskPlugin=task/cgroup, and ConstrainDevices=yes in cgroup.conf"
	const vfio = "mkdir /dev/vfio; for n in 0 1 2 3; do mknod /dev/vfio/$n c 61 $n; done; rm /dev/nvidia? /driver/gpus"
	withFence := func(o *cluster.Options) { o.Unfenced = false }
	usualGres := func(o *cluster.Options) { o.Gres, o.GresConf = "", "" }
	for name, c := range map[string]struct {
		site           cluster.Options
		job, says      string
		cure           func(*cluster.Options)
		cured, printed string // the job afterwards, if it is another, and what it prints, if not that it is shared
	}{
		"two models":   {site: cluster.Options{Unfenced: true, Prepare: "touch /driver/fast.3"}, says: fence, cure: withFence},
		"MIG":          {site: cluster.Options{Unfenced: true, MIG: []int{3}}, says: fence, cure: withFence},
		"a spare card": {site: cluster.Options{Unfenced: true, Gres: "gpu:3", GresConf: "Name=gpu File=/dev/nvidia[1-3]"}, says: fence, cure: withFence},
		"no_consume":   {site: cluster.Options{Gres: "gpu:no_consume:4"}, says: "take no_consume out of Gres=", cure: usualGres},
		"Gres= counts too few": {
			site: cluster.Options{Gres: "gpu:3", GresConf: "Name=gpu File=/dev/nvidia[0-3]"}, says: "Gres= must count them", cure: usualGres,
		},
		"select/linear": {
			site: cluster.Options{Unfenced: true, Conf: linear}, says: "set SelectType=select/cons_tres",
			cure: func(o *cluster.Options) { o.Conf = nil },
		},
		"a GRES of another name": {
			site: cluster.Options{Gres: "rtx4090:4", GresConf: "Name=rtx4090 File=/dev/nvidia[0-3]", Conf: []string{"GresTypes=rtx4090"}},
			job:  "--gres rtx4090:1 --gpu_cmode=shared", says: "write Name=gpu Type=rtx4090 in gres.conf", cured: "--gres gpu:rtx4090:1 --gpu_cmode=shared",
			cure: func(o *cluster.Options) {
				o.Gres, o.GresConf, o.Conf = "gpu:rtx4090:4", "Name=gpu Type=rtx4090 File=/dev/nvidia[0-3]", nil
			},
		},
		"cards bound to vfio": {
			site: cluster.Options{GresConf: "Name=gpu File=/dev/vfio/[0-3]", Prepare: vfio, Plugin: "partition_default=shared:Viz"},
			job:  "--gres gpu:1 -p Viz", says: "keep the node out with node_allow=none:NODE", printed: "modes",
			cure: func(o *cluster.Options) { o.Plugin += " node_allow=none:n1" },
		},
		"gres/mps": {
			site: cluster.Options{Gres: sharing("mps").Gres, GresConf: sharing("mps").GresConf, Conf: sharing("mps").Conf, Plugin: allowMPS},
			job:  "--gres gpu:1 --gpu_cmode=mps", says: "take mps out of this node's modes with node_allow=", cured: ordinary,
			cure: func(o *cluster.Options) { o.Plugin += " node_allow=shared,exclusive:n1" },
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
		t.Run(name+", cured", func(t *testing.T) {
			site := c.site
			c.cure(&site)
			r := rig.Own(t, site)
			assert.Equal(t, cmp.Or(c.printed, "modes shared"), submit(r, cmp.Or(c.cured, job)))
			assert.Zero(t, r.N1.Root("gpu-cmode check").Code)
		})
	}
}

func TestEachCureForAUserWorks(t *testing.T) {
	t.Parallel()
	const models, uuid = "touch /driver/fast.3", " --export=ALL,CUDA_VISIBLE_DEVICES=GPU-n1-3"
	for name, c := range map[string]struct {
		site                  cluster.Options
		job, says, cured, got string
	}{
		"no GPU":  {cluster.Options{Unfenced: true}, "--gpu_cmode=shared", "add --gres, as in --gres=gpu:1", ordinary, "modes shared"},
		"a shard": {sharing("shard"), "--gres shard:1 --gpu_cmode=shared", "ask for a whole GPU", ordinary, "modes shared"},
		"MIG":     {cluster.Options{MIG: []int{0}}, "--gres gpu:1 --gpu_cmode=prohibited", "ask for shared", ordinary, "modes shared"},
		"two models": {
			cluster.Options{Unfenced: true, Prepare: models}, ordinary, "export CUDA_DEVICE_ORDER=PCI_BUS_ID",
			ordinary + " --export=ALL,CUDA_DEVICE_ORDER=PCI_BUS_ID", "modes shared",
		},
		"another GPU's UUID": {
			cluster.Options{Unfenced: true, GresConf: "Name=gpu File=/dev/nvidia[0-3] Flags=no_gpu_env"}, ordinary + uuid, "ask for all of the node's GPUs",
			"--gres gpu:4 --gpu_cmode=shared" + uuid, "modes shared",
		},
		"two vendors": {
			cluster.Options{Unfenced: true, Gres: "gpu:5", GresConf: "Name=gpu File=/dev/nvidia[0-3]\nName=gpu File=/dev/kfd", Prepare: "mknod -m 666 /dev/kfd c 62 0"},
			ordinary, "ask for all of the node's GPUs", "--gres gpu:5 --gpu_cmode=shared", "modes shared shared shared shared",
		},
		"select/linear": {
			cluster.Options{Unfenced: true, Conf: linear}, "--gres gpu:1 --export=ALL,SLURM_GPU_CMODE=shared",
			"so it stays exclusive: ask for no mode", "--gres gpu:1", "modes exclusive exclusive exclusive exclusive",
		},
	} {
		t.Run(name, func(t *testing.T) {
			r := rig.Own(t, c.site)
			assert.Contains(t, submit(r, c.job), c.says)
			assert.Equal(t, c.got, submit(r, c.cured))
		})
	}
}

func TestSecondTerminalIsToldWhatWorksOnceAScriptsDaemonHasDied(t *testing.T) {
	r := withMPS(rig.Usual(t))
	job := r.OK("sbatch --parsable -w n1 --gres gpu:1 --gpu_cmode=mps --wrap 'hold a'")
	r.Reached("a")
	kill(r, r.N1.Daemons()...)
	r.Until("the daemon has gone", func() bool { return r.N1.Daemons() == nil })
	terminal := "srun --overlap --jobid " + job
	assert.Equal(t, []string{"n1: the job's MPS daemon has died, and CUDA may find its GPUs busy: ask for shared"}, rig.Messages(r.Try(terminal+" true").Err))
	r.Prints(terminal+" --gpu_cmode=shared cuda-app", "GPU-n1-0 direct")
	r.Continue("a")
}

func TestCheckFailsWhereAnotherPluginKeepsEverySrunFromStarting(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	const broken = "required /kit/lost.so\nrequired gpu_cmode.so"
	r.Command("srun", "#!/bin/sh\necho >>/cluster/home/sruns; exec /usr/bin/srun \"$@\"")
	r.Plugstack(broken)
	for _, command := range []string{"check --node-only", "check --plugstack /etc/slurm/plugstack.conf"} {
		assert.Equal(t, cluster.Result{}, r.N1.Root("gpu-cmode "+command), command)
	}
	r.Plugstack(broken + " timeout=soon")
	assert.Len(t, rig.Messages(r.N1.Root("gpu-cmode check").Err), 1)
	assert.NoFileExists(t, r.Home("sruns"))

	r.Plugstack(broken)
	for _, host := range []*cluster.Host{r.Login, r.N1} {
		result := host.Root("gpu-cmode check")
		assert.Equal(t, 1, result.Code)
		assert.Contains(t, result.Err, "srun --help exits with status 1, so every srun fails")
	}
	assert.Equal(t, cluster.Result{}, r.N2.Root("rm $(realpath /usr/bin/srun); PATH=/usr/sbin gpu-cmode check"), "a node may lack srun")
	r.Plugstack("required gpu_cmode.so")
	assert.Equal(t, cluster.Result{}, r.N1.Root("gpu-cmode check"))
	r.Prints("/usr/bin/srun -w n1 "+ordinary+" cuda-modes", "modes shared")
}

func TestCheckWarnsOfANodeThatNeedsTheControllerAndLacksScontrol(t *testing.T) {
	r := rig.Own(t, slurmsDefaults)
	r.Admin(r.N1, "rm $(realpath /usr/bin/scontrol)")
	result := r.N1.Root("gpu-cmode check")
	assert.Zero(t, result.Code)
	assert.Contains(t, result.Err, "warning: scontrol is not installed")
}

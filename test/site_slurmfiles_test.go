package test

import (
	"fmt"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/internal/slurmconf"
	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

func TestEmptyGresCancelsThatOfTheDefaultLine(t *testing.T) {
	r := rig.Own(t, cluster.Options{
		Conf: []string{"NodeName=DEFAULT Gres=gpu:4"}, N2: &cluster.Cards{Gres: `""`}, GresConf: "NodeName=n1 Name=gpu File=/dev/nvidia[0-3]",
	})
	r.Prints("sinfo -hNp all -o %G", "gpu:4", "(null)")
	r.Admin(r.N2, "rm /usr/lib/libnvidia-ml.so.1; gpu-cmode check && SLURMD_NODENAME=n2 /kit/gpu-cmode-health")
	assert.Equal(t, "idle idle", r.NodeStates())
}

// slurmdsGPUs reads what "slurmd -G" has printed, and returns the GPUs' count and files. The files of one GPU have one index.
func slurmdsGPUs(output string) (count int, files []string) {
	indices := map[string]bool{}
	for _, match := range regexp.MustCompile(`Name=gpu .*Index=(\d+) .*File=(\S+)`).FindAllStringSubmatch(output, -1) {
		indices[match[1]], files = true, append(files, strings.Split(match[2], ",")...)
	}
	return len(indices), files
}

func TestWeFindTheSameGPUsInSlurmsFilesAsSlurmd(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	r.Admin(r.N1, "mkdir /dev/dri; for n in 0 1 2 3; do mknod /dev/dri/card$n c 61 $n; ln -s nvidia$n /dev/gpu$n; done")
	const plain, typed = "Name=gpu File=/dev/nvidia[0-3]", "Name=gpu Type=a File=/dev/nvidia[0-1]\nName=gpu Type=2080ti File=/dev/nvidia[2-3]"
	withoutCgroups := "" // or a second slurmd would set them up, even for -G
	if cluster.Slurm() >= 2411 {
		withoutCgroups = "cd /site; echo CgroupPlugin=disabled >cgroup.conf; sed -i '/^Proctrack\\|^TaskPlugin\\|^PrologFlags/d' slurm.conf; " +
			"echo ProctrackType=proctrack/linuxproc >>slurm.conf; "
	}
	each := func(format string) (text string) {
		for n := range 4 {
			text += fmt.Sprintf(format+"\n", n)
		}
		return text
	}
	for _, c := range []struct{ nodes, gres string }{
		{"NodeName=n1 Gres=gpu:4", plain},
		{"NodeName=n1 Gres=gpu:4(S:0)", plain},
		{"NodeName=n1 Gres=gpu:a:2(S:0-1),gpu:2080ti:2(S:1)", typed},
		{"NodeName=n1 Gres=gpumem:no_consume:24G,gpu:4", plain + "\nName=gpumem Count=24G Flags=CountOnly"},
		{"NodeName=n1 Gres=gpu:no_consume:4", plain},
		{"NodeName=n1 Gres=gpu:4", each("Name=gpu MultipleFiles=/dev/nvidia%[1]d,/dev/dri/card%[1]d")},
		{"NodeName=n1 Gres=gpu:4", each("Name=gpu MultipleFiles=/dev/dri/card%[1]d,/dev/gpu%[1]d")},
		{"NodeName=n1 Gres=gpu:4", "Name=gpu File=/dev/gpu[0-3]"},
		{"NodeName=n1 Gres=gpu:4", "Name=gpu Count=4 File=/dev/nvidia0,/dev/nvidia[1,2],/dev/nvidia3"},
		{"NodeName=localhost Gres=gpu:4", plain},
		{"NodeName=n2 Gres=gpu:1\nNodeName=localhost Gres=gpu:4", "NodeName=localhost " + plain},
		{"NodeName=box NodeHostname=localhost Gres=gpu:4", "NodeName=box " + plain},
		{"NodeName=g[1-2] NodeHostname=n[2,1] Gres=gpu:4", "NodeName=g1 Name=gpu File=/dev/nvidia0\nNodeName=g2 " + plain},
		{"NodeName=DEFAULT Gres=gpu:4\nNodeName=DEFAULT CPUs=1\nNodeName=n[0-9]", "AutoDetect=off\n" + plain},
		{"nodename = n1 \\\r\n\tgres=\"gpu:4\" # Gres=gpu:1\r", "# GPUs\r\n\r\nname = gpu \\\r\n file=\"/dev/nvidia[0-3]\"\r"},
		{"NodeName=n1 Gres=gpu:4,shard:1K", plain + " Cores=0\nName=shard Count=1K"},
		{"NodeName=n1 Gres=gpu:3", "Name=gpu File=/dev/nvidia[0-2]"},
		{"NodeName=n1 Gres=gpu", "Name=gpu File=/dev/nvidia2"},
	} {
		r.Write("nodes", "GresTypes=gpu,gpumem,shard\n"+c.nodes+"\n")
		r.Write("gres", c.gres+"\n")
		const change = "sed -i '/^NodeName\\|^GresTypes/d' slurm.conf; cat /cluster/home/nodes >>slurm.conf; cp /cluster/home/gres gres.conf"
		check := inCopy(r.N1, change, "check")
		slurmd := r.N1.Root(withoutCgroups + "SLURM_CONF=/site/slurm.conf slurmd -G 2>&1").Out
		count, files := slurmdsGPUs(slurmd)
		require.Positive(t, count, "%v\n%s", c, slurmd)

		conf, err := slurmconf.Load(r.N1.Path("/site/slurm.conf"))
		require.NoError(t, err)
		node := conf.Node(conf.NodeOf("n1"))
		assert.Equal(t, []int{count, count}, []int{node.Count("gpu"), len(node.GresConf.Files)}, c)
		assert.ElementsMatch(t, files, slices.Concat(node.GresConf.Files...), c)
		assert.Equal(t, !strings.Contains(c.nodes, "gpu:no_consume"), check.Code == 0, "%v\n%s", c, check)
		assert.Zero(t, inCopy(r.N1, change, "check --node-only").Code, "no file that Slurm accepts drains the node: %v", c)
		assert.NotContains(t, check.Err, "SLURMD_NODENAME", c)
	}
}

func TestJobsRunAndCheckPassesWithASocketSuffixAndMultipleFiles(t *testing.T) {
	r := rig.Own(t, cluster.Options{
		Devices: []int{0, 1}, Gres: "gpu:2(S:0)", Prepare: "mkdir /dev/dri; mknod /dev/dri/card0 c 61 0; mknod /dev/dri/card1 c 61 1",
		GresConf: "Name=gpu MultipleFiles=/dev/nvidia0,/dev/dri/card0\nName=gpu MultipleFiles=/dev/nvidia1,/dev/dri/card1",
	})
	r.Prints("srun -w n1 --gres gpu:1 --gpu_cmode=shared $Q; srun -w n1 --gres gpu:2 --gpu_cmode=prohibited $Q", shared, prohibited, prohibited)
	assert.Equal(t, cluster.Result{}, r.N1.Root("gpu-cmode check && gpu-cmode reset"))
}

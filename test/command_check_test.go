package test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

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

func TestCheckPassesOnHealthyHostsAndChangesNothing(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	assert.Equal(t, cluster.Result{}, r.N1.Root("env -i SLURMD_NODENAME=n1 /usr/sbin/gpu-cmode check"))
	assert.Equal(t, cluster.Result{}, r.Login.Root("gpu-cmode check"))
	assert.Equal(t, cluster.Result{}, r.Login.Root("gpu-cmode reset"))
	r.N1.SetModes("SEEE")
	assert.Equal(t, 1, r.N1.Root("gpu-cmode check").Code)
	assert.Equal(t, "SEEE", r.N1.Modes())
	assert.NoDirExists(t, r.N1.Path("/run/gpu_cmode"))
	r.N1.SetModes("EEEE")
}

func TestCheckNamesEachFaultAndItsAdvice(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	for _, c := range []struct {
		harm, says string
		code       int
	}{
		{": >plugstack.conf", "does not list the plugin: run gpu-cmode enable", 1},
		{"echo Required gpu_cmode.so >plugstack.conf", `plugstack.conf:1: Slurm ignores "Required gpu_cmode.so"`, 1},
		{"echo required /no/gpu_cmode.so >plugstack.conf", "no such file or directory: install it, or correct the path", 1},
		{"echo PluginDir=/nowhere >>slurm.conf", "gpu_cmode.so is not in Slurm's PluginDir (/nowhere)", 1},
		{`printf 'required gpu_cmode.so\r\n' >plugstack.conf`, "save the file with Unix line ends", 1},
		{"echo required gpu_cmode.so >>plugstack.conf", "listed twice", 1},
		{"mkfifo fifo; echo include /site/fifo >>plugstack.conf", "/site/fifo is a FIFO", 1},
		{"install -m 600 /dev/null secret; echo include /site/secret >>plugstack.conf", "users cannot read /site/secret", 1},
		{"install -m 700 /kit/gpu_cmode.so .; echo required /site/gpu_cmode.so >plugstack.conf", "users cannot read /site/gpu_cmode.so", 1},
		{`printf '#!/bin/sh\necho slurm 21.08.8' >slurmd; chmod +x slurmd`, "but this is Slurm 21.08: build it again", 1},
		{"echo required gpu_cmode.so timeout=soon >plugstack.conf", `bad argument "timeout=soon": use 1 to 3600 seconds`, 1},
		{"touch gpu_cmode.lua; echo \"required lua.so $PWD/*.lua\" >>plugstack.conf", "delete line 2 of /site/plugstack.conf", 1},
		{"echo nvmlInit_v2 -1 error 9 >/driver/faults", "Driver Not Loaded; repair the driver until nvidia-smi works", 1},
		{"echo nvmlDeviceGetComputeMode 2 error 15 >/driver/faults", "/dev/nvidia2: nvmlDeviceGetComputeMode: GPU is lost", 1},
		{"echo 'NodeName=n[1-2] Name=gpu File=/dev/nvidia[0-1,3]' >gres.conf", "the step can use /dev/nvidia0, /dev/nvidia2, but Slurm gave it 1 of them, so it stays exclusive: gres.conf must list every GPU", 1},
		{"printf 2 >/driver/mode.3", "/dev/nvidia3 is prohibited, but should be exclusive: run gpu-cmode reset", 1},
		{"sed -i '$d' /driver/gpus", "Slurm gives n1 4 GPUs, but the driver has 3", 1},
		{"mv /dev/nvidia2 /dev/away; trap 'mv /dev/away /dev/nvidia2' EXIT", "/dev/nvidia2 is missing", 1},
		{"sed -i s/gpu:4/gpu:3/ slurm.conf", "the node has 4 GPUs, but Slurm knows 3", 1},
		{"sed -i s/gpu:4/gpu:a:1,gpu:b:2/ slurm.conf; echo AutoDetect=nvml >gres.conf", "the node has 4 GPUs, but Slurm knows 3", 1},
		{"echo Name=gpu Count=4 Flags=CountOnly >gres.conf", "see that gres.conf has File=", 1},
		{"echo PrologFlags=RunInJob >>slurm.conf; sed -i 's/$/ partition_default=shared:Viz/' plugstack.conf", "partition_default= reaches only a script's node", 1},
		{"sed -i s/gpu:4/gpu:4,shard:8/ slurm.conf; sed -i s/File/Type=a\\ File/ gres.conf", "warning: n1 has shards, but /dev/nvidia0 is exclusive, so jobs cannot share it: set node_default=shared:n1", 0},
		{"sed -i s/gpu:4/gpu:9/ slurm.conf; sed -i '1s/0 1$/1 1/' /driver/gpus", "warning: n1 refuses a request for exclusive: a MIG instance has no compute modes", 0},
		{"sed -i '2s/1$/0/' /driver/gpus", "warning: persistence mode is off on /dev/nvidia1,", 0},
		{"echo SlurmdDebug=Error >>slurm.conf", "warning: under SlurmdDebug=Error, slurmd's log gets no line", 0},
		{"sed -i /Constrain/d cgroup.conf", "warning: ConstrainDevices is off", 0},
		{"echo PrologFlags=Alloc,RunInJob >>slurm.conf; ln -s /bin/true srun", "warning: under PrologFlags=RunInJob", 0}, // an old srun rejects that flag
		{`printf '\r\n' >>plugstack.conf`, "warning: /site/plugstack.conf:2: the line holds only a CR", 0},
		{"echo required gpu_cmode.so node_default=exclusive:N1,n2 >plugstack.conf", `warning: node_default= names "N1", but slurm.conf has no such node`, 0},
		{"echo required gpu_cmode.so node_allow=shared:n[01-09] >plugstack.conf", `warning: node_allow= names "n01", "n02", "n03", "n04", "n05", 4 more, but`, 0},
		{"echo required gpu_cmode.so partition_default=shared:viz,all >plugstack.conf", `warning: partition_default= names "viz", but slurm.conf has no such partition`, 0},
		{"echo required gpu_cmode.so \\#$(printf %05000d) >plugstack.conf", "warning: /site/plugstack.conf:1: Slurm cuts the line", 0},
		{"echo optional gpu_cmode.so >plugstack.conf", "warning: /site/plugstack.conf:1: under optional, a node that lacks", 0},
		{"echo required gpu_cmode.so nvidia_path=/$(printf %04090d) drain=yes >plugstack.conf", "/site/plugstack.conf:1: Slurm cuts the plugin's arguments", 1},
	} {
		result := inCopy(r.N1, c.harm, "check")
		assert.Equal(t, c.code, result.Code, c.harm)
		assert.Contains(t, result.Err, c.says)
		assert.Len(t, rig.Messages(result.Err), 1, result.Err)
		assert.Empty(t, result.Out)
		r.N1.ResetDriver()
	}
}

func TestCheckPassesWhatWorks(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	job := r.Hold("alice", "a", "srun -w n1 --gres gpu:1 --gpu_cmode=shared hold a")
	for _, change := range []string{
		"for n in 0 1 2 3; do ln -s /dev/nvidia$n gpu$n; done; echo 'Name=gpu File=/site/gpu[0-3]' >gres.conf",
		"echo AutoDetect=nvml >gres.conf",
		"sed -i s/gpu:4/gpu:4,gpumem:no_consume:24G/ slurm.conf",
		"mkdir d; grep Node slurm.conf >d/nodes; sed -i /Node/d slurm.conf; echo Include d/nodes >d/all; echo Include d/all >>slurm.conf",
		"cp /kit/gpu_cmode.so /usr/lib/also_gpu_cmode.so; echo required also_gpu_cmode.so >plugstack.conf",
		"touch /dev/nvidia7; mkdir /dev/dri; touch /dev/dri/renderD128",
	} {
		for _, command := range []string{"check", "reset", "status >/dev/null"} {
			assert.Equal(t, cluster.Result{}, inCopy(r.N1, change, command), change)
			r.Admin(r.N1, "rm -rf /dev/nvidia7 /dev/dri")
		}
	}
	user := r.N1.Start("bob", "gpu-cmode check").Wait()
	assert.Equal(t, cluster.Result{Err: "gpu_cmode: warning: the GPUs' modes, the claims in /run/gpu_cmode and slurmd are not checked: that part needs root"}, user)

	r.N1.SetModes("PEEE")
	assert.Equal(t, cluster.Result{Err: "gpu_cmode: /dev/nvidia0 is prohibited, but should be shared: run gpu-cmode reset", Code: 1}, r.N1.Root("gpu-cmode check"))
	job.Finish()
}

func TestEndlessFileIsRefusedWithinBoundedMemoryAndTime(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	capped := fmt.Sprintf("ulimit -d 1000000 -t %d; ", 10*cluster.Slowness())
	for _, file := range []string{"plugstack.conf", "slurm.conf", "gres.conf", "cgroup.conf"} {
		result := inCopy(r.N1, capped+"echo include /dev/zero >>"+file, "check")
		assert.Equal(t, 1, result.Code, file)
		assert.Contains(t, result.Err, "/dev/zero: over the limit of", file)
	}
	job := allocate(r, "-w n1 --gres gpu:1")
	r.Admin(r.N1, "cp -rL /etc/slurm /cluster/home/etc; echo include /dev/zero >>/etc/slurm/cgroup.conf")
	assert.Contains(t, r.N1.Root("gpu-cmode check").Err, "cannot read cgroup.conf: /dev/zero: over the limit of 64 MiB")
	assert.Equal(t, []string{"n1: cannot read cgroup.conf: /dev/zero: over the limit of 64 MiB for a file and its includes"},
		r.Refused("SLURM_CONF=$PWD/etc/slurm.conf srun --jobid "+job+" --gpu_cmode=shared true"))
	r.Admin(r.N1, "cp /cluster/home/etc/cgroup.conf /etc/slurm/")
	r.OK("scancel " + job)
}

func TestCheckAsksSlurmAboutADynamicNode(t *testing.T) {
	r := rig.Own(t, cluster.Options{Dynamic: true})
	r.Prints("srun -w n2 --gres gpu:1 --gpu_cmode=shared $Q", shared)
	assert.Equal(t, cluster.Result{}, inCopy(r.N2, "rm gres.conf; sed -i 's/$/ node_allow=shared:n[2-4]/' plugstack.conf", "check"))
	result := inCopy(r.N2, "rm gres.conf; sed -i '$d' /driver/gpus", "check")
	assert.Equal(t, 1, result.Code)
	assert.Contains(t, result.Err, "Slurm gives n2 4 GPUs, but the driver has 3")
}

func TestCheckAsksSrunOnAConfiglessSubmitHost(t *testing.T) {
	r := rig.Own(t, cluster.Options{Configless: true})
	const check = `unshare -m bash -c 'mount -t tmpfs none /cluster/etc; SLURM_CONF_SERVER=login gpu-cmode check'`
	assert.Equal(t, cluster.Result{}, r.Login.Root(check))
	r.Admin(r.Login, "rm /usr/lib/*/slurm-wlm/gpu_cmode.so")
	result := r.Login.Root(check)
	assert.Equal(t, 1, result.Code)
	assert.Contains(t, result.Err, "gpu_cmode.so")
}

func TestCheckOnTheControllerFailsWhereConfiglessNodesLackThePlugin(t *testing.T) {
	r := rig.Own(t, cluster.Options{Configless: true})
	r.Admin(r.Login, "cd /etc/slurm; mkdir d; echo required gpu_cmode.so | tee d/gpu.conf gpu.conf; echo include gpu.conf >outer.conf")
	for name, sent := range map[string]bool{
		"/etc/slurm/d/*.conf": false, "d/gpu.conf": false, "gpu.conf": cluster.Slurm() >= 2302, "outer.conf": cluster.Slurm() >= 2302,
	} {
		r.Plugstack("include " + name)
		r.Admin(r.Login, "scontrol reconfigure")
		r.Until("n1 has the file", func() bool { return r.N1.Root("grep -F '"+name+"' /run/slurm/conf/plugstack.conf").Code == 0 })
		r.Until("n1 lists the plugin or not", func() bool { return (r.N1.Root("gpu-cmode check").Code == 0) == sent })
		for _, command := range []string{"check", "enable"} {
			result := r.Login.Root("gpu-cmode " + command)
			assert.Equal(t, sent, result.Code == 0, "%s: %s", name, result)
			assert.Equal(t, sent, !strings.Contains(result.Err, "configless nodes would run without the plugin"), name)
		}
	}
	// In a copy, since slurmctld takes "?" for part of the name, and from 23.02 waits a minute for that file.
	assert.Contains(t, inCopy(r.Login, "echo 'include gp?.conf' >plugstack.conf", "check").Err, "configless nodes would run without the plugin")
	shared := inCopy(r.Login, "echo include /cluster/etc/gpu.conf >plugstack.conf", "check")
	assert.Zero(t, shared.Code)
	assert.Contains(t, shared.Err, "warning: Slurm does not send /cluster/etc/gpu.conf")
	assert.Equal(t, 1, inCopy(r.Login, "echo PlugStackConfig=/site/gpu.conf >>slurm.conf", "check").Code)
	assert.Equal(t, cluster.Result{}, inCopy(r.Login, "echo 'include d/*.conf' >plugstack.conf; sed -i /configless/d slurm.conf", "check"))
}

func TestCheckNoticesASlurmdThatStartedWithoutThePlugin(t *testing.T) {
	r := rig.Own(t, cluster.Options{NoPlugin: true})
	for args, code := range map[string]int{"": 0, "partition_default=shared:Viz": 1} {
		r.Plugstack("required gpu_cmode.so " + args)
		result := r.N1.Root("gpu-cmode check")
		assert.Equal(t, code, result.Code, args)
		assert.Contains(t, result.Err, "slurmd started before the plugin was listed")
	}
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

func TestCheckFailsWhereAMissingCommandLosesTheJobWideMode(t *testing.T) {
	t.Parallel()
	for _, command := range []string{"squeue", "scontrol"} {
		t.Run(command, func(t *testing.T) {
			r := rig.Own(t, twoTypes("contain", false))
			// Root's PATH still has the command, but a worker has no PATH.
			r.Admin(r.N1, fmt.Sprintf("mkdir /root/bin; cp /usr/bin/%s /root/bin; rm $(realpath /usr/bin/%[1]s)", command))
			result := r.N1.Root("PATH=/root/bin:$PATH gpu-cmode check")
			assert.Equal(t, 1, result.Code)
			assert.Contains(t, result.Err, command+" is not installed, so no job gets its job-wide mode")
			assert.Zero(t, r.N1.Root("gpu-cmode check --node-only").Code)

			r.Admin(r.N1, "mv /root/bin/* /usr/local/bin; gpu-cmode check")
			job := allocate(r, "-w n1 --gres gpu:a:1 --gpu_cmode=shared")
			modesBecome(r, "SEEE", "EEEE")
			r.OK("scancel " + job)
		})
	}
}

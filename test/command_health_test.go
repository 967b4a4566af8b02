package test

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net"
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
	for name, c := range map[string]struct{ harm, advice string }{
		"no library":        {"rm /usr/lib/libnvidia-ml.so.1", "cp /kit/libnvidia-ml.so.1 /usr/lib"},
		"an old library":    {"cp /kit/incomplete.so /usr/lib/libnvidia-ml.so.1", "cp /kit/libnvidia-ml.so.1 /usr/lib"},
		"no driver":         {harm: "echo nvmlInit_v2 -1 error 9 >/driver/faults"},
		"a lost GPU":        {harm: "echo '* 0 error 15' >/driver/faults"},
		"a missing GPU":     {harm: "sed -i 1d /driver/gpus"},
		"a bad record":      {"echo '{' >/run/gpu_cmode/gpu0", "rm /run/gpu_cmode/gpu0"},
		"an open directory": {"chmod 777 /run/gpu_cmode", "chmod 700 /run/gpu_cmode"},
		"no room in /run":   {"! cat /dev/zero >/run/full", "rm /run/full"},
	} {
		t.Run(name, func(t *testing.T) {
			r := rig.Usual(t)
			r.OK("srun -w n1 --gres gpu:1 --gpu_cmode=shared true")
			r.AllEnded()
			r.Admin(r.N1, c.harm)
			agree(t, r, inTheWay)
			r.N1.ResetDriver()
			r.Admin(r.N1, cmp.Or(c.advice, "true"))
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
	r := rig.Own(t, cluster.Options{Plugin: allowMPS + " timeout=" + (cluster.Timeout() / 15).String()})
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

func TestHealthCheckDrainsNoNodeWhoseDriverIsOnlySlow(t *testing.T) {
	r := rig.Own(t, cluster.Options{Plugin: "timeout=" + fmt.Sprint(30*cluster.Slowness())})
	r.N1.Faults("nvmlInit_v2 -1 sleep 19000")
	assert.Equal(t, cluster.Result{}, r.N1.Root("env -i SLURMD_NODENAME=n1 /kit/gpu-cmode-health"))
	assert.Equal(t, "idle idle", r.NodeStates())
}

func TestHealthCheckRepairsFirstAndDrainsOnlyIfThatFails(t *testing.T) {
	r := rig.Own(t, cluster.Options{Conf: []string{"HealthCheckProgram=/cluster/bin/health", fmt.Sprint("HealthCheckInterval=", 2*cluster.Slowness())},
		Commands: map[string]string{"health": "#!/bin/sh\nexec /kit/gpu-cmode-health"}})
	noCheckRuns := func() bool { return r.N1.Root("pgrep -f '[h]ealth'").Code == 1 }
	r.N1.SetModes("EPEE")
	r.Until("the GPU is repaired", func() bool { return r.N1.Modes() == "EEEE" })
	r.Until("that check has ended", noCheckRuns)
	assert.Equal(t, "idle idle", r.NodeStates())

	r.N1.Faults("nvmlDeviceSetComputeMode 1 error 999")
	r.N1.SetModes("EPEE")
	r.Until("the node is drained", func() bool { return r.NodeStates() == "drain idle" })
	assert.Contains(t, r.OK("scontrol show node n1 | grep Reason | tr -d :"), "/dev/nvidia1 nvmlDeviceSetComputeMode Unknown Error")
	r.Command("health", "#!/bin/sh\n")
	r.N1.ResetDriver()
	r.Until("the last check has ended", noCheckRuns)
	r.Admin(r.N1, "gpu-cmode reset && scontrol update node=n1 state=resume")
	require.NoError(t, r.N1.RestartSlurmd()) // or the node would count as silent until Slurm's next ping
}

// nhc returns the manual's lines as a script that fails where NHC would drain the node.
func nhc(r *rig.Rig) string {
	return `PATH=/sbin:/usr/sbin:/bin:/usr/bin; die() { exit $1; }; ` + strings.ReplaceAll(r.Example("docs/operating.md", "NHC"), "* || ", "")
}

func TestPromiseTypoInPlugstackDrainsNoNodeThroughTheHealthRecipes(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	r.Admin(r.N1, "mv /usr/sbin/gpu-cmode /usr/local/sbin; ln -s /usr/local/sbin/gpu-cmode /cluster/bin") // as after make install
	r.Admin(r.N1, "rm /usr/sbin/nvidia-cuda-mps-server; mkdir -m 777 /open; cp /usr/lib/libnvidia-ml.so.1 /open")
	for _, typo := range []string{
		"required gpu_cmode.so alow=shared", "required gpu_cmode.so default=shared timeout=soon", "", "Required gpu_cmode.so",
		"required /no/gpu_cmode.so", "required gpu_cmode.so\r", "required gpu_cmode.so\nrequired gpu_cmode.so",
		"required gpu_cmode.so allow=mps", "required gpu_cmode.so nvidia_path=/open", "include /cluster/etc/plugstack.conf",
	} {
		r.Plugstack(typo)
		assert.Equal(t, 1, r.N1.Root("gpu-cmode check").Code, typo)
		result := r.N1.Root("SLURMD_NODENAME=n1 /kit/gpu-cmode-health; " + nhc(r))
		assert.Zero(t, result.Code, "%s\n%s", typo, result)
		require.Equal(t, "idle idle", r.NodeStates(), typo)
	}
	r.Plugstack("required gpu_cmode.so nvidia_path=/opt")
	r.N1.Faults("nvmlInit_v2 -1 error 9")
	assert.Equal(t, 1, r.N1.Root(nhc(r)).Code, "the node's own fault")
}

const healthCheck = "env -i SLURMD_NODENAME=n1 /kit/gpu-cmode-health"

// elsewhere is a slurmd that reads its own prefix's etc/slurm.conf. Debian's has no other prefix, so it gets -f in a copy.
const elsewhere = `#!/bin/bash
prefix=$(realpath /usr/sbin/slurmd) && prefix=${prefix%/sbin/*}
if [ $prefix = /usr ]; then
	prefix=/opt/slurm && install -D /usr/sbin/slurmd $prefix/sbin/slurmd && set -- "$@" -f $prefix/etc/slurm.conf
fi
ln -sfn /cluster/etc $prefix/etc && rm -f /etc/slurm
exec $prefix/sbin/slurmd "$@"`

func TestHealthCheckFindsTheConfigurationOfTheSlurmdThatRuns(t *testing.T) {
	t.Parallel()
	for name, slurmd := range map[string]string{
		"its own prefix": elsewhere,
		"SLURM_CONF":     "#!/bin/bash\nrm -f /etc/slurm; SLURM_CONF=/cluster/etc/slurm.conf exec /usr/sbin/slurmd \"$@\"",
	} {
		t.Run(name, func(t *testing.T) {
			r := rig.Own(t, cluster.Options{Commands: map[string]string{"slurmd": slurmd}})
			r.N1.SetModes("EPEE")
			assert.Contains(t, r.N1.Root("env -i /usr/sbin/gpu-cmode check --node-only").Err, "/dev/nvidia1 is prohibited, but should be exclusive")
			r.Admin(r.N1, healthCheck)
			assert.Equal(t, "EEEE", r.N1.Modes())
		})
	}
}

func TestHealthCheckThatFindsNoConfigurationSaysSoAndDrainsNothing(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	syslog, err := net.ListenPacket("unixgram", r.N1.Path("/dev/log"))
	require.NoError(t, err)
	r.Admin(r.N1, "rm /etc/slurm")
	r.Command("srun", "#!/bin/sh\nSLURM_CONF=/cluster/etc/slurm.conf exec /usr/bin/srun \"$@\"") // it knows the path, as one with a --sysconfdir does
	const says = "the node is not checked: cannot find slurm.conf: set SLURM_CONF, or use --plugstack"
	for _, command := range []string{"gpu-cmode check --node-only", "gpu-cmode check", healthCheck} {
		assert.Equal(t, cluster.Result{Err: "gpu_cmode: warning: " + says}, r.N1.Root(command), command)
	}
	assert.Equal(t, "idle idle", r.NodeStates())
	require.NoError(t, syslog.SetDeadline(time.Now().Add(cluster.Timeout())))
	line := make([]byte, 200)
	size, _, err := syslog.ReadFrom(line)
	require.NoError(t, err)
	assert.Contains(t, string(line[:size]), says)
	require.NoError(t, syslog.Close())
}

func TestHealthCheckKeepsAnAdministratorsReason(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	r.N1.Faults("nvmlInit_v2 -1 error 9")
	for _, reason := range []string{"ticket 4711", "gpu_cmode: a fault; ticket 4712"} {
		r.Admin(r.Login, "scontrol update node=n1 state=drain reason='"+reason+"'")
		r.Admin(r.N1, healthCheck)
		assert.Equal(t, reason, r.Admin(r.Login, "sinfo -hRo %E"))
	}
	r.Admin(r.Login, "scontrol update node=n1 state=resume")
	r.Admin(r.N1, healthCheck)
	assert.Contains(t, r.Admin(r.Login, "sinfo -hRo %E"), "gpu_cmode: no NVIDIA driver")
	r.Admin(r.Login, "scontrol update node=n1 state=resume")
	require.NoError(t, r.N1.RestartSlurmd()) // or the node would count as silent until Slurm's next ping
}

func TestLinesForNHCDrainNothingOnceThePackageIsGone(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	r.Admin(r.N1, "rm /usr/sbin/gpu-cmode")
	assert.Equal(t, cluster.Result{}, r.N1.Root(nhc(r)))
}

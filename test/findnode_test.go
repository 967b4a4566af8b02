package test

import (
	"net"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

const healthCheck = "env -i SLURMD_NODENAME=n1 /kit/gpu-cmode-health"

func TestPromiseResetFindsANodeWhoseNameIsAnAliasOfItsHost(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	r.N1.SetModes("SSSS")
	r.Admin(r.N1, "sed -i 's/ n1$/ n1.lab.example n1/' /etc/hosts")
	rename := func(line string) string {
		return `sed -i 's/^NodeName=n.1-2. Port=[^ ]*/NodeName=n1.lab.example/' slurm.conf; echo required gpu_cmode.so ` + line + ` >plugstack.conf`
	}
	keptOut := rename("default=exclusive node_allow=none:n1.lab.example")
	assert.Equal(t, cluster.Result{Out: "n1.lab.example allows no mode, so its GPUs get no default"}, inCopy(r.N1, keptOut, "reset"))
	assert.Equal(t, cluster.Result{}, inCopy(r.N1, rename("default=exclusive node_default=shared:n1.lab.example"), "reset && SLURM_CONF=/site/slurm.conf gpu-cmode check"))

	r.Admin(r.N1, "rm $(realpath /usr/bin/scontrol)")
	result := inCopy(r.N1, keptOut, "reset")
	assert.Equal(t, 1, result.Code)
	assert.Contains(t, result.Err, "slurm.conf has no node n1")
	assert.Empty(t, r.N1.Changes())
	assert.Zero(t, inCopy(r.N1, rename("default=exclusive"), "reset").Code, "no argument depends on the name")
}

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
	require.NoError(t, syslog.SetDeadline(time.Now().Add(cluster.Patience())))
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

// Package packages tests what "make deb rpm install" produces. scripts/testing/test-packages runs it.
package packages

import (
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

// installed returns a cluster whose hosts have a .deb in place of the kit's files.
func installed(t *testing.T, options cluster.Options, deb string) *rig.Rig {
	options.NoPlugin = true
	r := rig.Own(t, options)
	r.OK("mkdir build && cp /kit/*.deb build")
	for _, host := range append(r.Nodes(), r.Login) {
		r.Admin(host, "rm /usr/lib/*/slurm-wlm/gpu_cmode.so /usr/sbin/gpu-cmode && dpkg -i "+deb)
	}
	require.NotContains(t, r.OK("srun --help"), "gpu_cmode", "installing switches nothing on")
	return r
}

const newDeb = "build/*.deb"

func TestDebUpgradesTheLastVersionUnderARunningJob(t *testing.T) {
	r := installed(t, cluster.Options{}, "/kit/released-packages/*.deb")
	r.Admin(r.Login, "gpu-cmode enable allow=shared,mps")
	job := r.Hold("alice", "a", "salloc -Q -w n1 --gres gpu:1 --gpu_cmode=mps srun bash -c 'hold a; cuda-app; srun --overlap cuda-app'")
	for _, host := range append(r.Nodes(), r.Login) {
		assert.NotContains(t, r.Admin(host, "dpkg -i "+newDeb+" 2>&1 && dpkg --verify gpu-cmode && test -s /usr/share/doc/gpu-cmode/CHANGELOG.md"), "WARNING")
	}
	assert.Equal(t, "gpu-cmode "+version(t), r.Admin(r.N1, "gpu-cmode check && gpu-cmode --version"))
	result := job.Finish()
	assert.Equal(t, 2, strings.Count(result.Out, "GPU-n1-0 server"), result)
	assert.Empty(t, result.Err)
}

// followREADME runs each part of a code block on the hosts that its comment names. All hosts share one plugstack.conf.
func followREADME(t *testing.T, r *rig.Rig, heading string) {
	for _, part := range strings.Split("\n"+r.Example("README.md", heading), "\n# ")[1:] {
		where, commands, _ := strings.Cut(part, "\n")
		hosts := []*cluster.Host{r.Login}
		switch {
		case strings.Contains(where, "on every node and submit host"):
			hosts = append(hosts, r.Nodes()...)
		case where == "On every GPU node:":
			hosts = r.Nodes()
		default:
			require.Equal(t, "Once for each plugstack.conf:", where)
		}
		for _, host := range hosts {
			assert.NotContains(t, r.Admin(host, "set -e; exec 2>&1\n"+commands), "WARNING")
		}
	}
}

func TestREADMEInstallsThePluginCompletelyAndUndoesThat(t *testing.T) {
	r := rig.Own(t, slurmsDefaults)
	r.OK("mkdir build && cp /kit/*.deb build")
	for _, host := range append(r.Nodes(), r.Login) {
		r.Admin(host, "rm /usr/lib/*/slurm-wlm/gpu_cmode.so /usr/sbin/gpu-cmode")
	}
	r.N1.SetModes("SSSS")
	r.N2.SetModes("SSSS")

	followREADME(t, r, "Install")
	assert.Contains(t, r.OK("srun --help | tr -s ' \n' ' '"), "Default is exclusive")
	r.Prints("srun -N2 --gres gpu:1 cuda-modes", "modes exclusive", "modes exclusive")
	for _, node := range r.Nodes() {
		assert.Contains(t, r.Admin(node, "cat /run/systemctl.log"), "enable gpu-cmode-reset")
		assert.NotContains(t, r.Admin(node, "gpu-cmode check 2>&1"), "restart slurmd")
	}
	command, output, _ := strings.Cut(strings.TrimSpace(r.Example("README.md", "Use")), "\n")
	r.Prints(strings.TrimPrefix(command, "$ "), output)
	r.AllEnded()

	followREADME(t, r, "Undo it")
	assert.NotContains(t, r.OK("srun --help"), "gpu_cmode")
	r.Prints("srun -N2 --gres gpu:1 cuda-modes", "modes exclusive", "modes exclusive")
}

func TestPackageWarnsOnlyIfItIsRemovedWhileSlurmLoadsIt(t *testing.T) {
	r := installed(t, slurmsDefaults, newDeb)
	r.Admin(r.Login, "gpu-cmode enable")
	r.Admin(r.Login, "dpkg -i build/*.deb 2>&1 | { ! grep WARNING; }")
	removal := r.Login.Root("dpkg -r gpu-cmode")
	assert.Zero(t, removal.Code)
	assert.Contains(t, removal.Err, "*** WARNING: gpu_cmode.so is gone, but Slurm is still told to load it:\n/etc/slurm/plugstack.conf:1:")
	r.Plugstack("")
}

func TestREADMEsStepsAreSafeForAnyPlugstackAndPluginDir(t *testing.T) {
	r := installed(t, cluster.Options{}, newDeb)
	steps, _, _ := strings.Cut("set -e; umask 077\n"+r.Example("README.md", "Install"), "# On every GPU node")
	// As in SchedMD's packages, PluginDir is not our directory.
	r.Admin(r.Login, `mkdir /usr/lib/slurm; ln -s /usr/lib/*/slurm-wlm/* /usr/lib/slurm; rm /usr/lib/slurm/gpu_cmode.so
		echo PluginDir=/usr/lib/slurm >>/etc/slurm/slurm.conf`)
	const other = "optional /kit/picky.so"
	for _, before := range []string{
		"true", ": >plugstack.conf", "printf '" + other + "' >plugstack.conf", "printf '" + other + " # why' >plugstack.conf",
		`printf '` + other + ` a=b\r\n#required gpu_cmode.so\r\n' >plugstack.conf`,
		"mkdir -p d; printf 'include /etc/slurm/d/*.conf' >plugstack.conf; echo " + other + " >d/a.conf",
		"printf '" + other + "' >real; ln -s real plugstack.conf",
	} {
		old := r.Admin(r.Login, "cd /etc/slurm; rm -f plugstack.conf; "+before+"; cat plugstack.conf 2>/dev/null || true")
		for range 2 {
			r.Admin(r.Login, steps)
			assert.Regexp(t, `^`+regexp.QuoteMeta(old)+`\n?(?m:^)required /usr/lib/\S+/gpu_cmode.so default=exclusive$`, r.OK("cat /etc/slurm/plugstack.conf"), before)
		}
		assert.Contains(t, r.OK("sbatch --help"), "--gpu_cmode", before)
	}
	r.Admin(r.Login, "sed -i /PluginDir/d /etc/slurm/slurm.conf")
}

func TestEnableChangesNothingUnlessThePluginWouldWork(t *testing.T) {
	r := installed(t, cluster.Options{}, newDeb)
	for command, cause := range map[string]string{
		`printf '#!/bin/sh\necho slurm 23.11.1' >slurmd; chmod +x slurmd; PATH=$PWD:$PATH gpu-cmode enable`: "but this is Slurm 23.11: build it again",
		"gpu-cmode enable defualt=shared":          `bad argument "defualt=shared"`,
		"gpu-cmode enable 'nvidia_path=/my files'": "cannot hold a space",
		"touch gpu_cmode.lua; echo \"optional lua.so $PWD/*.lua\" >other; gpu-cmode --plugstack other enable": "also loads the Lua plugin",
	} {
		result := r.Login.Root(command)
		assert.Equal(t, 1, result.Code, command)
		assert.Contains(t, result.Err, cause)
		assert.Empty(t, r.Admin(r.Login, "! grep -s gpu_cmode.so other /etc/slurm/plugstack.conf"))
	}
	assert.Contains(t, r.Admin(r.Login, "gpu-cmode --plugstack new enable partition_default=shared:gpus 2>&1"), `warning: partition_default= names "gpus"`)
	r.Admin(r.Login, "gpu-cmode enable default=shared && gpu-cmode enable default=shared && gpu-cmode enable")
	assert.Contains(t, r.OK("sbatch --help | xargs -0 | tr -s ' \n' ' '"), "Default is shared")
	r.Admin(r.Login, "gpu-cmode enable default=exclusive")
	assert.Contains(t, r.OK("sbatch --help | xargs -0 | tr -s ' \n' ' '"), "Default is exclusive")
}

func TestLinkedSnippetLeavesSlurmWorkingAfterRemoval(t *testing.T) {
	r := installed(t, cluster.Options{}, newDeb)
	r.Admin(r.Login, "set -e; cd /etc/slurm; mkdir d; ln -s /usr/share/gpu_cmode/gpu_cmode.conf d; echo 'include d/*.conf' >plugstack.conf")
	r.Prints("srun --gres gpu:1 --gpu_cmode=shared $Q", "Default")
	for _, host := range append(r.Nodes(), r.Login) {
		assert.NotContains(t, r.Admin(host, "dpkg -r gpu-cmode 2>&1"), "WARNING")
	}
	assert.Equal(t, cluster.Result{Out: "Exclusive_Process"}, r.Try("srun -Q --gres gpu:1 $Q"))
}

func TestPackagesHoldTheirFilesAtTheUsualPathsAndNeedTheirSlurm(t *testing.T) {
	const inKit = `cd "$TEST_KIT"; `
	python := strings.Split(shell(t, `cd scripts; printf -- '-rw-r--r-- root/root /usr/share/gpu_cmode/%s\n' *.py`), "\n")
	for plugins, c := range map[string]struct{ list, needs, want string }{
		"/usr/lib/" + shell(t, "gcc -print-multiarch") + "/slurm-wlm": {
			`dpkg -c gpu-cmode_*-1.slurm22.05_*.deb | awk '{print $1, $2, substr($6, 2)}'`, "dpkg -f *.deb Depends",
			"slurm-wlm-basic-plugins (>= 22.05) | slurm-smd (>= 22.05), slurm-wlm-basic-plugins (<< 22.06) | slurm-smd (<< 22.06)",
		},
		"/usr/lib64/slurm": {
			`rpm --dbpath "$TMPDIR/rpm" -qlvp gpu-cmode-*-1.slurm22.05.*.rpm | awk '{print $1, $3 "/" $4, $9}'`,
			`rpm --dbpath "$TMPDIR/rpm" -qRp *.rpm | sort`, "(slurm >= 22.05 with slurm < 22.06)",
		},
	} {
		assert.ElementsMatch(t, append([]string{
			"-rw-r--r-- root/root " + plugins + "/gpu_cmode.so",
			"-rwxr-xr-x root/root /usr/sbin/gpu-cmode",
			"-rw-r--r-- root/root /usr/share/man/man8/gpu_cmode.8.gz",
			"-rw-r--r-- root/root /usr/share/man/man8/gpu-cmode.8.gz",
			"-rw-r--r-- root/root /usr/share/gpu_cmode/gpu_cmode.conf",
			"-rw-r--r-- root/root /usr/share/gpu_cmode/THIRD_PARTY_LICENSES",
			"-rwxr-xr-x root/root /usr/share/gpu_cmode/acceptance",
			"-rwxr-xr-x root/root /usr/libexec/gpu-cmode-reset",
			"-rwxr-xr-x root/root /usr/libexec/gpu-cmode-health",
			"-rw-r--r-- root/root /usr/lib/systemd/system/gpu-cmode-reset.service",
		}, python...), strings.Split(shell(t, inKit+c.list+" | grep -vE '^d|/usr/share/doc/'"), "\n"))
		assert.Contains(t, shell(t, inKit+c.needs), c.want)
	}
}

// Package packages tests what "make deb rpm install" produces. scripts/testing/test-packages runs it.
package packages

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

// installed returns a cluster whose hosts have the .deb in place of the kit's files.
func installed(t *testing.T) *rig.Rig {
	r := rig.Own(t, cluster.Options{NoPlugin: true})
	r.OK("mkdir build && cp /kit/*.deb build")
	for _, host := range append(r.Nodes(), r.Login) {
		r.Admin(host, "rm /usr/lib/*/slurm-wlm/gpu_cmode.so /usr/sbin/gpu-cmode && dpkg -i build/*.deb")
	}
	require.NotContains(t, r.OK("srun --help"), "gpu_cmode", "installing switches nothing on")
	return r
}

func TestREADMEWorksWithTheDeb(t *testing.T) {
	r := installed(t)
	r.Admin(r.N1, "set -e\n"+r.Example("README.md", "Install")) // all hosts share /etc/slurm
	examples := strings.Split("\n"+r.Example("README.md", "Use"), "\n$ ")[1:]
	require.NotEmpty(t, examples)
	for _, example := range examples {
		command, output, _ := strings.Cut(strings.TrimSpace(example), "\n")
		r.Prints(command, output)
	}

	r.Admin(r.Login, "dpkg -i build/*.deb 2>&1 | { ! grep WARNING; }")
	removal := r.Login.Root("dpkg -r gpu-cmode")
	assert.Zero(t, removal.Code)
	assert.Contains(t, removal.Err, "*** WARNING: gpu_cmode.so is gone, but Slurm is still told to load it:\n/etc/slurm/plugstack.conf:1:")
	r.Plugstack("")
}

func TestLinkedSnippetLeavesSlurmWorkingAfterRemoval(t *testing.T) {
	r := installed(t)
	r.Admin(r.Login, "set -e\n"+r.Example("docs/install.md", "Switching it on"))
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
			"-rw-r--r-- root/root /usr/lib/systemd/system/gpu-cmode-reset.service",
		}, python...), strings.Split(shell(t, inKit+c.list+" | grep -vE '^d|/usr/share/doc/'"), "\n"))
		assert.Contains(t, shell(t, inKit+c.needs), c.want)
	}
}

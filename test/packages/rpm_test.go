package packages

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
)

// withRPM runs a script in which rpm works on $root: a throwaway copy of the test cluster's
// system, whose only packages are dummies for glibc and for a Slurm.
func withRPM(t *testing.T, slurm, version, script string) string {
	t.Helper()
	t.Setenv("SCRIPT", fmt.Sprintf(`
		mkdir upper work root
		mount -t overlay -o "lowerdir=$TEST_ROOT,upperdir=upper,workdir=work" root root
		root=$PWD/root
		rpm() { command rpm --root "$root" --dbpath /var/lib/rpm "$@"; }
		dummy() {
			printf '%%s\n' "Name: $1" "Version: $2" "Release: 1" "Summary: dummy" "License: none" "${@:3}" %%description %%files >spec
			rpmbuild --quiet -bb --dbpath "$PWD/db" -D "_topdir $PWD" spec
			rpm -U RPMS/*/"$1-$2"-1.*.rpm
		}
		dummy glibc 2.36 "Provides: $(command rpm --dbpath "$PWD/db" -qRp "$TEST_KIT"/*.rpm | grep -E '^(/bin/|libc.so|rtld)' | xargs)" 2>/dev/null
		dummy %s %s 2>/dev/null
		%s`, slurm, version, script))
	return shell(t, `cd `+t.TempDir()+`; unshare --mount bash -euo pipefail -c "$SCRIPT"`)
}

func TestRPMInstallsAndGoesBesideItsSlurm(t *testing.T) {
	for _, slurm := range []string{"slurm", "slurm-ohpc"} {
		t.Run(slurm, func(t *testing.T) {
			output := withRPM(t, slurm, "22.05.11", `
				rpm -i "$TEST_KIT"/*.rpm
				rpm -V gpu-cmode
				ld.so root/usr/lib64/slurm/gpu_cmode.so --version
				chroot root gpu-cmode --version
				if dummy `+slurm+` 23.02.0; then exit 1; fi
				cp root/usr/share/gpu_cmode/gpu_cmode.conf root/etc/slurm/plugstack.conf
				rpm -e gpu-cmode
				echo "left: [$(find upper -mindepth 1 -name '*gpu?cmode*')]"`)
			assert.Contains(t, output, "gpu_cmode "+version(t)+"\ngpu-cmode "+version(t)+"\n")
			assert.Contains(t, output, "is needed by (installed) gpu-cmode", "Slurm must not be upgraded alone")
			assert.Contains(t, output, stillListed+"/etc/slurm/plugstack.conf:")
			assert.Contains(t, output, "left: []")
		})
	}
}

func TestRPMRefusesAnotherSlurmRelease(t *testing.T) {
	for _, slurm := range []string{"slurm", "slurm-ohpc"} {
		for _, release := range []string{"21.08.8", "23.02.0"} {
			t.Run(slurm+"-"+release, func(t *testing.T) {
				assert.Regexp(t, `slurm >= 22.05.* is needed by gpu-cmode`, withRPM(t, slurm, release, `! rpm -i "$TEST_KIT"/*.rpm`))
			})
		}
	}
}

func TestRPMUpgradesTheLastVersion(t *testing.T) {
	output := withRPM(t, "slurm", "22.05.11", `
		rpm -i "$TEST_KIT"/released-packages/*.rpm
		cp root/usr/share/gpu_cmode/gpu_cmode.conf root/etc/slurm/plugstack.conf
		rpm -U "$TEST_KIT"/*.rpm
		rpm -V gpu-cmode
		rpm -q --queryformat '%{VERSION}' gpu-cmode`)
	assert.NotContains(t, output, "WARNING")
	assert.Regexp(t, "(^|\n)"+version(t)+"$", output)
}

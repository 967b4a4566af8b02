package packages

import (
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
)

const stillListed = "*** WARNING: gpu_cmode.so is gone, but Slurm is still told to load it:\n"

// uninstall runs a script in a copy of what "make install" wrote, and then "make uninstall"
// with no compiler and no Go. It returns what that printed, and the files that are left.
func uninstall(t *testing.T, script string) (output, left string) {
	root := t.TempDir()
	shell(t, `cp -a "$TEST_KIT/installed/." `+root+"; cd "+root+"; "+script)
	output = shell(t, "PATH="+without(t, "go cc gcc")+" make -s uninstall PREFIX=/opt/site DESTDIR="+root)
	return strings.ReplaceAll(output, root, ""), shell(t, "cd "+root+"; find . ! -type d -o -name gpu_cmode | sort")
}

func TestUninstallRemovesAllThatInstallWrote(t *testing.T) {
	output, left := uninstall(t, `wants=etc/systemd/system/multi-user.target.wants
		mkdir -p $wants; ln -s /opt/site/lib/systemd/system/gpu-cmode-reset.service $wants`)
	assert.Empty(t, output)
	assert.Empty(t, left)
}

func TestUninstallLeavesWhatIsNotItsOwn(t *testing.T) {
	_, left := uninstall(t, `touch opt/site/share/gpu_cmode/site.py opt/site/share/man/man8/other.8
		wants=etc/systemd/system/multi-user.target.wants
		mkdir -p $wants; touch etc/gpu-cmode-reset.service; ln -s /etc/gpu-cmode-reset.service $wants`)
	assert.Equal(t, `./etc/gpu-cmode-reset.service
./etc/systemd/system/multi-user.target.wants/gpu-cmode-reset.service
./opt/site/share/gpu_cmode
./opt/site/share/gpu_cmode/site.py
./opt/site/share/man/man8/other.8`, left)
}

func TestUninstallWarnsOfALineThatIsLeft(t *testing.T) {
	t.Setenv("SLURM_CONF", "/opt/slurm/etc/slurm.conf")
	for _, file := range []string{
		"/etc/slurm/plugstack.conf", "/usr/local/etc/plugstack.conf",
		"/opt/site/etc/plugstack.conf.d/a.conf", "/opt/slurm/etc/plugstack.conf",
	} {
		output, _ := uninstall(t, "install -D opt/site/share/gpu_cmode/gpu_cmode.conf ."+file)
		assert.Contains(t, output, stillListed+file+":")
	}
}

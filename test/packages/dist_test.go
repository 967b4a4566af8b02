package packages

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
)

func version(t *testing.T) string { return shell(t, `cat "$TEST_KIT/version"`) }

// scripts/testing/isolate leaves this test no network. The Go is Debian's, which has no LICENSE.
func TestSourceArchiveBuildsAloneAndKnowsItsVersion(t *testing.T) {
	top, path := t.TempDir(), os.Getenv("TEST_DEBIAN_GO")+":"+without(t, "go git")
	shell(t, "cd "+top+`
		git init -q && git -c user.name=site -c user.email=site@localhost commit -q --allow-empty -m other
		tar -xf "$TEST_KIT"/gpu_cmode-*.tar.gz`)
	source := filepath.Join(top, "gpu_cmode-"+version(t))
	build := "env -i PATH=" + path + " HOME=" + top + ` GOPROXY=off make -C ` + source + ` CPPFLAGS="-I$TEST_ROOT/opt/include"`
	shell(t, build+"; "+build+" install PREFIX="+top+"/site")
	assert.Equal(t, "gpu-cmode "+version(t), shell(t, top+"/site/sbin/gpu-cmode --version"))
	assertLicenses(t, top+"/site/share/gpu_cmode/THIRD_PARTY_LICENSES")

	withGit := "cd " + source + "; make -s build/version; cat build/version"
	assert.Equal(t, version(t), shell(t, withGit))
	assert.NotContains(t, shell(t, "rm "+source+"/VERSION; "+withGit), "+", "the commit is the other repository's")
}

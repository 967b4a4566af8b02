package packages

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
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
	build := "env -i PATH=" + path + " HOME=" + top + ` GOCACHE="$TMPDIR/go" GOPROXY=off make -C ` + source + ` CPPFLAGS="-I$TEST_ROOT/opt/include"`
	shell(t, build+"; "+build+" install PREFIX="+top+"/site")
	assert.Equal(t, "gpu-cmode "+version(t), shell(t, top+"/site/sbin/gpu-cmode --version"))
	assertLicenses(t, top+"/site/share/gpu_cmode/THIRD_PARTY_LICENSES")
}

func TestVersionIsTheSameEverywhere(t *testing.T) {
	assert.Equal(t, slices.Repeat([]string{version(t)}, 5), strings.Fields(shell(t, `cat VERSION; sed -n 's/^## //p' CHANGELOG.md | head -n 1; cd "$TEST_KIT"
		./gpu-cmode --version | cut -d' ' -f2; dpkg -f *.deb Version | cut -d- -f1; rpm --dbpath "$TMPDIR/rpm" -qp --queryformat '%{VERSION}' *.rpm`)))
}

// asASite runs a script in an empty directory, with no network, no git, and Debian's Go 1.24.
func asASite(t *testing.T, script string) (dir string) {
	dir = t.TempDir()
	path := os.Getenv("TEST_DEBIAN_GO") + ":" + without(t, "go git")
	shell(t, "cd "+dir+`; env -i PATH=`+path+` HOME=$PWD GOCACHE="$TMPDIR/go" GOPROXY=off CPPFLAGS="-I$TEST_ROOT/opt/include" KIT="$TEST_KIT" bash -euc '`+script+"'")
	return dir
}

// Slurm's headers are outside any package here, so the tools are told not to look for one.
func TestSiteBuildsTheSamePackagesTwiceFromTheArchiveAlone(t *testing.T) {
	const both = `tar -xf $KIT/gpu_cmode-*.tar.gz; env -C gpu_cmode-*/ dpkg-buildpackage --no-sign --no-check-builddeps
		rpmbuild -ta --nodeps --define "dist .el9" $KIT/gpu_cmode-*.tar.gz`
	// An RPM's header names the source package, which has the path of its build in it.
	const files = `; rpm --dbpath "$TMPDIR/rpm" -qp --dump rpmbuild/RPMS/*/gpu-cmode-*-1.slurm22.05.el9.*.rpm`
	first, second := asASite(t, both), asASite(t, both)
	assert.Equal(t, shell(t, "cd "+first+"; sha256sum *.deb"), shell(t, "cd "+second+"; sha256sum *.deb"))
	assert.Equal(t, shell(t, "cd "+first+files), shell(t, "cd "+second+files))
	assert.NotEmpty(t, shell(t, "ls "+first+"/rpmbuild/SRPMS/*.src.rpm"))
}

func TestDebsMaintainerIsTheBuilderOrElseAnInvalidAddress(t *testing.T) {
	const ours = "The gpu_cmode developers <nobody@gpu-cmode.invalid>"
	assert.Equal(t, ours, shell(t, `tar -xOf "$TEST_KIT"/gpu_cmode-*.tar.gz --wildcards '*/debian/control' | sed -n 's/^Maintainer: //p'`))
	for env, want := range map[string]string{
		``: ours,
		`DEBEMAIL=hpc@site.example DEBFULLNAME="The site"`: "The site <hpc@site.example>",
		`DEBEMAIL="HPC team <hpc@site.example>"`:           "HPC team <hpc@site.example>",
	} {
		dir := asASite(t, `tar -xf $KIT/gpu_cmode-*.tar.gz; env -C gpu_cmode-*/ `+env+` dpkg-buildpackage --build=binary --no-sign --no-check-builddeps`)
		assert.Equal(t, want, shell(t, "dpkg -f "+dir+"/*.deb Maintainer"))
	}
}

func TestLintersMissOnlyALicenceAPackagerAndASignature(t *testing.T) {
	errors := shell(t, `cd "$TEST_KIT"; { lintian *.deb || true; rpmlint *.rpm || true; } 2>&1 | sed -n 's/^E: gpu-cmode: \(\S*\).*/\1/p; s/.*: E: \(\S*\).*/\1/p'`)
	assert.ElementsMatch(t, []string{"no-copyright-file", "no-packager-tag", "no-signature"}, strings.Fields(errors))
}

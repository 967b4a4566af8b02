package packages

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/test/internal/cluster"
)

// shell runs a script that must succeed on this machine, and returns all that it printed.
func shell(t *testing.T, script string) string {
	t.Helper()
	if err := cluster.Available(); err != nil {
		t.Skip(err)
	}
	output, err := exec.Command("bash", "-euo", "pipefail", "-c", script).CombinedOutput()
	require.NoError(t, err, "%s\n%s", script, output)
	return strings.TrimSpace(string(output))
}

func TestPluginExportsOnlySPANKsSymbols(t *testing.T) {
	symbols := strings.Fields(shell(t, `nm -D --defined-only --format=just-symbols "$TEST_KIT/gpu_cmode.so"`))
	assert.Contains(t, symbols, "slurm_spank_init")
	for _, symbol := range symbols {
		assert.Regexp(t, `^(slurm_spank_\w+|plugin_(name|type|version)|spank_plugin_version)$`, symbol)
	}
}

func TestBothProgramsAreHardenedButBindLazily(t *testing.T) {
	for _, name := range []string{"gpu_cmode.so", "gpu-cmode"} {
		elf := shell(t, `readelf -W --file-header --segments --dynamic "$TEST_KIT/`+name+`"`)
		for _, wanted := range []string{`Type: +DYN`, `GNU_RELRO`, `GNU_STACK.* RW `} {
			assert.Regexp(t, wanted, elf, name)
		}
		assert.NotRegexp(t, `BIND_NOW|TEXTREL|RPATH|RUNPATH| RWE |NEEDED.*(nvidia|slurm)`, elf, name)
	}
	// Only the plugin has C that these can protect.
	assert.Equal(t, "2", shell(t, `nm -Du "$TEST_KIT/gpu_cmode.so" | grep -cE '__stack_chk_fail|__snprintf_chk'`))
}

// scripts/testing/test-packages has run "make install DESTDIR=$TEST_KIT/installed PREFIX=/opt/site".
func TestMakeInstallHonoursDestdirAndPrefix(t *testing.T) {
	plugin := "/opt/site/lib/" + shell(t, "gcc -print-multiarch") + "/slurm-wlm/gpu_cmode.so"
	root := os.Getenv("TEST_KIT") + "/installed"
	assert.FileExists(t, root+plugin)
	assert.Equal(t, "opt\nsite", shell(t, `cd "$TEST_KIT/installed"; ls -A; ls -A opt`))
	assert.Equal(t, "required "+plugin+` default=exclusive
ExecStart=/opt/site/libexec/gpu-cmode-reset
until "/opt/site/sbin/gpu-cmode" reset "$@"; do`,
		shell(t, `cd "$TEST_KIT/installed/opt/site"; grep -hE '^(required|ExecStart|until)' share/gpu_cmode/*.conf lib/systemd/system/* libexec/*`))
}

func TestMissingHeaderNamesThePackageToInstall(t *testing.T) {
	assert.Contains(t, shell(t, `! make BUILD="$TMPDIR/build" CPPFLAGS=-nostdinc`), "cannot find slurm/spank.h: install libslurm-dev")
}

// scripts/testing/test-packages has built awake.so from the same source, without the linker script.
func TestBuildRejectsALibraryThatStartsGo(t *testing.T) {
	assert.Contains(t, shell(t, `cd "$TEST_KIT"; ./loadcheck ./gpu_cmode.so; ! ./loadcheck ./awake.so`), "awake.so starts a thread when loaded")
}

package worker

import (
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"gpu_cmode/cmode"
	"gpu_cmode/internal/fence"
	"gpu_cmode/nvml/mock"
)

// newRoot returns the root of a node with one GPU.
func newRoot(t *testing.T) string {
	root := t.TempDir()
	require.NoError(t, os.Mkdir(root+"/run", 0o755))
	require.NoError(t, os.Mkdir(root+"/dev", 0o755))
	require.NoError(t, os.WriteFile(root+"/dev/nvidia0", nil, 0o666))
	return root
}

func serve(root string, driver cmode.Driver, words []string) string {
	var out strings.Builder
	Serve(words, &out, root, func(cmode.Settings) cmode.Driver { return driver })
	return out.String()
}

// These words and replies never change: a step that began before an upgrade still sends
// the former, and knows only the latter.
func TestHook1IsUnderstood(t *testing.T) {
	root, driver := newRoot(t), mock.New(0)
	const step = " hook=1 job=7 step=0 uid=0 node=n1 arg=timeout=5 env=SLURM_STEP_GPUS=0 "
	call := func(words string) string { return serve(root, driver, strings.Fields(words)) }

	assert.Equal(t, "deadline 33000\nok\n", call("check hook=1 option=shared client=srun"))
	assert.Regexp(t, `^deadline 8000
set SLURM_GPU_CMODE=shared
unset SLURM_SPANK_GPU_CMODE
hold 7\.0\.[0-9a-f]+
watch /dev/nvidia0
ok
$`, call("begin"+step+"env=SLURM_SPANK_GPU_CMODE=Shared"))

	require.NoError(t, os.Mkdir(root+"/run/gpu_cmode/steps/7.0.1", 0o700))
	folder, err := os.Open(root + "/run/gpu_cmode/steps/7.0.1")
	require.NoError(t, err)
	require.NoError(t, unix.Flock(int(folder.Fd()), unix.LOCK_EX))
	assert.Equal(t, `deadline 8000
log job 7 step 0 (root): GPU-0 (/dev/nvidia0): exclusive -> shared
set SLURM_STEP_GPU_CMODE=shared
ok
`, call("claim"+step+"folder=7.0.1 env=SLURM_GPU_CMODE=shared"))

	require.NoError(t, folder.Close())
	assert.Equal(t, `deadline 8000
log end of job 7 step 0 (root): GPU-0 (/dev/nvidia0): shared -> exclusive
ok
`, call("release"+step+"folder=7.0.1"))
	for _, verb := range []string{"prolog", "claim-job", "epilog"} {
		assert.Regexp(t, `^deadline \d+\nok\n$`, call(verb+" hook=1 job=7 step=4294967292 uid=0 node=n1"))
	}
	assert.Equal(t, "deadline 33000\nskip\nok\n", call("begin hook=1 job=7 step=0"))
}

func TestKeyOfALaterHookIsIgnoredAndItsVerbRefused(t *testing.T) {
	assert.Equal(t, "deadline 33000\nok\n", serve(newRoot(t), mock.New(), []string{"check", "hook=3", "colour=red"}))
	assert.Equal(t, "error cannot understand the hook: unknown verb \"paint\"\nfail\n", serve(newRoot(t), mock.New(), []string{"paint"}))
}

func TestCAndGoNameTheSameVariables(t *testing.T) {
	source, err := os.ReadFile("../../request.c")
	require.NoError(t, err)
	text := string(source)
	for _, define := range regexp.MustCompile(`#define (\w+) (".*")`).FindAllStringSubmatch(text, -1) {
		text = strings.ReplaceAll(text, define[1], define[2])
	}
	var names []string
	for _, list := range regexp.MustCompile(`(?:step|prolog)_vars\[\] = \{([^}]*)\}`).FindAllStringSubmatch(strings.ReplaceAll(text, `" "`, ""), -1) {
		names = append(names, regexp.MustCompile(`\w{5,}`).FindAllString(list[1], -1)...)
	}
	assert.Equal(t, append([]string{requestVar}, fallbacks...), names)
}

func FuzzProtocol(f *testing.F) {
	for _, seed := range []string{
		"", "check\x00option=a\nok\x00earlier=", "claim\x00job=-1", "epilog\x00job=1\x00arg=drain=yes",
		"claim\x00node=\nok\n\x00env=SLURM_STEP_GPUS=0\x00option=shared\x00folder=../..",
		"begin\x00step=4294967292\x00env=\x00env==", "claim\x00env=SLURM_STEP_GPUS=0\x00node=" + strings.Repeat("é", 2000),
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, words string) {
		if verb, _, _ := strings.Cut(words, "\x00"); verb == "step" || verb == "child" || strings.Contains(words, "SLURM_CONF") {
			t.Skip("it would need a socket, or read a file of this machine")
		}
		driver := mock.New(0)
		reply := serve(newRoot(t), driver, strings.Split(words, "\x00"))
		require.Regexp(t, `^((deadline|log|warn|error|set|unset|hold|watch) [^\x00-\x1f]+\n|skip\n)*(ok|fail)\n$`, reply)
		for line := range strings.Lines(reply) {
			require.Less(t, len(line), 1024)
		}
		require.Equal(t, cmode.Exclusive, driver.Peek(0), "no step is live")
	})
}

func TestPartitionIsTheJobsOwnAmongItsArrays(t *testing.T) {
	assert.Equal(t, "viz", partitionOf("7", "71 all\n7 viz\n8 all\n"))
	assert.Empty(t, partitionOf("7", "71 viz\n"))
}

func TestOnlyAZeroSaysThatATaskMayUseAFile(t *testing.T) {
	assert.Equal(t, fence.Answer{nil, unix.EPERM, unix.ENOENT, unix.Errno(0)}, parseAnswer("0 1 2 x "))
}

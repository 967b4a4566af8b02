package worker

import (
	"os"
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"gpu_cmode/internal/config"
	"gpu_cmode/internal/inventory"
	"gpu_cmode/internal/nvidia"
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

func serve(root string, driver nvidia.Driver, words []string) string {
	var out strings.Builder
	Serve(words, &out, root, func(config.Settings) nvidia.Driver { return driver })
	return out.String()
}

func TestUnknownKeyIsIgnoredButAnUnknownVerbOrAnOldProtocolIsRefused(t *testing.T) {
	const refusal = "error cannot understand the hook: "
	for words, reply := range map[string]string{
		"check hook=3 colour=red":           "deadline 33000\nok\n",
		"paint hook=2":                      refusal + "unknown verb \"paint\"\nfail\n",
		"claim hook=2":                      refusal + "unknown verb \"claim\"\nfail\n",
		"release hook=1 job=7 folder=7.0.1": refusal + "it speaks protocol 1, which this version no longer does: start the step again\nfail\n",
	} {
		assert.Equal(t, reply, serve(newRoot(t), mock.New(), strings.Fields(words)))
	}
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
	assert.Equal(t, slices.Concat([]string{requestVar}, fallbacks, []string{srunsRequest}), names)
}

func FuzzProtocol(f *testing.F) {
	for _, seed := range []string{
		"", "check\x00hook=2\x00option=a\nok\x00earlier=", "release\x00hook=2\x00job=-1", "epilog\x00hook=2\x00job=1\x00arg=drain=yes",
		"prolog\x00hook=2\x00node=\nok\n\x00env=SLURM_JOB_GPUS=0\x00option=shared", "release\x00hook=1",
		"release\x00hook=2\x00step=4294967292\x00env=\x00env==", "paint\x00hook=2\x00node=" + strings.Repeat("é", 2000),
	} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, words string) {
		if verb, _, _ := strings.Cut(words, "\x00"); verb == "step" || verb == "child" || strings.Contains(words, "SLURM_CONF") {
			t.Skip("it would need a socket, or read a file of this machine")
		}
		driver := mock.New(0)
		reply := serve(newRoot(t), driver, strings.Split(words, "\x00"))
		require.Regexp(t, `^((deadline|log|warn|error|set|unset) [^\x00-\x1f]+\n)*(ok|fail)\n$`, reply)
		for line := range strings.Lines(reply) {
			require.Less(t, len(line), 1024)
		}
		require.Equal(t, nvidia.Exclusive, driver.Peek(0), "no step is live")
	})
}

func TestOnlyAZeroSaysThatATaskMayUseAFile(t *testing.T) {
	assert.Equal(t, inventory.Answer{nil, unix.EPERM, unix.ENOENT, unix.Errno(0)}, parseAnswer("0 1 2 x "))
}

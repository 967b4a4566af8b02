package main

import (
	"io"
	"io/fs"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/internal/config"
)

func TestEnableChangesTheGivenKeysAndKeepsTheOthers(t *testing.T) {
	const old = "Default=shared node_allow=shared:n1 timeout=9 node_allow=mps:n2\r"
	for given, want := range map[string]string{
		"":                                    "Default=shared node_allow=shared:n1 timeout=9 node_allow=mps:n2",
		"Default=shared drain=":               "Default=shared node_allow=shared:n1 timeout=9 node_allow=mps:n2",
		"default=exclusive":                   "node_allow=shared:n1 timeout=9 node_allow=mps:n2 default=exclusive",
		"node_allow= TIMEOUT= drain=yes":      "Default=shared drain=yes",
		"node_allow=:n3 node_allow=shared:n4": "Default=shared timeout=9 node_allow=:n3 node_allow=shared:n4",
		"node_allow= defualt=":                "Default=shared timeout=9 defualt=", // which the check of the new line refuses
	} {
		merged, err := mergeArguments(strings.Split(old, " "), strings.Fields(given))
		require.NoError(t, err)
		assert.Equal(t, want, strings.Join(merged, " "), given)
	}
	merged, _ := mergeArguments([]string{"defualt=shared"}, []string{"defualt="})
	assert.Empty(t, merged, "a typo can be taken out")
}

func TestOnlyThePluginsLineChanges(t *testing.T) {
	const others = "# site\r\n#required gpu_cmode.so\noptional other.so gpu_cmode.so\nrequired gpu_cmode_audit.so"
	const text, old = "# site\r\n\trequired gpu_cmode.so a=b # why\r\noptional other.so", "required gpu_cmode.so a=b"
	for _, c := range []struct{ text, old, want string }{
		{text, old, "# site\r\n\tnew # why\r\noptional other.so"},
		{others, "", others + "\nnew\n"},
		{"", "", "new\n"},
		// An editor has changed the file since it was read.
		{"optional first.so\n" + old, old, "optional first.so\nnew"},
		{others, old, ""},
		{text, "", ""},
		{text, old + " c=d", ""},
	} {
		got, err := new(site).withLine(c.text, c.old, "new")
		assert.Equal(t, c.want, got, c)
		assert.Equal(t, c.want == "", err != nil, c)
	}
	rest, removed := new(site).withoutOurLines(others + "\n" + text + "\noptional /lib/gpu_cmode.so")
	assert.Equal(t, others+"\n# site\r\noptional other.so\n", rest)
	assert.Equal(t, []string{old, "optional /lib/gpu_cmode.so"}, removed)
}

func TestWaitForTheLockHasALimit(t *testing.T) {
	s := &site{path: t.TempDir() + "/plugstack.conf"}
	require.NoError(t, s.lockStack(time.Minute))
	assert.ErrorContains(t, s.lockStack(50*time.Millisecond), ".gpu-cmode.lock: another gpu-cmode has held it for 0.05s")
}

func TestFileKeepsItsModeAndItsLinks(t *testing.T) {
	for name, link := range map[string]func(string, string) error{"symbolic": os.Symlink, "hard": os.Link} {
		dir := t.TempDir()
		require.NoError(t, os.WriteFile(dir+"/real", []byte("a long old text"), 0o600))
		require.NoError(t, os.Chmod(dir+"/real", 0o664))
		require.NoError(t, link(dir+"/real", dir+"/link"))
		reader, err := os.Open(dir + "/real")
		require.NoError(t, err)
		require.NoError(t, editFile(dir+"/link", func(text string) (string, error) { return text[7:], nil }))

		for _, path := range []string{"/real", "/link"} {
			text, _ := os.ReadFile(dir + path)
			info, _ := os.Stat(dir + path)
			assert.Equal(t, []any{"old text", fs.FileMode(0o664)}, []any{string(text), info.Mode()}, name)
		}
		entries, _ := os.ReadDir(dir)
		assert.Len(t, entries, 2)
		if seen, _ := io.ReadAll(reader); name == "symbolic" {
			assert.Equal(t, "a long old text", string(seen), "an srun that has opened the file reads all of the old one")
		}
		require.NoError(t, reader.Close())
	}
}

func TestHostIsToldOnlyWhatIsLeftThere(t *testing.T) {
	node := hostFacts{hasGPUs: true, runsSlurmd: true, slurmdLacksUs: true}
	done := hostFacts{hasGPUs: true, runsSlurmd: true, resetsAtEachBoot: true}
	for _, c := range []struct {
		host       hostFacts
		args, want string
	}{
		{node, "", "systemctl restart slurmd; gpu-cmode check"},
		{node, "default=exclusive", "systemctl restart slurmd; gpu-cmode reset; systemctl enable gpu-cmode-reset; gpu-cmode check"},
		{node, "default=exclusive allow=none", "gpu-cmode check"},
		{done, "default=exclusive", "gpu-cmode reset; gpu-cmode check"},
		{hostFacts{sendsConfig: true}, "default=exclusive", "scontrol reconfigure; gpu-cmode check; # On each GPU node, gpu-cmode enable says what is left there."},
	} {
		settings, _ := config.Parse(strings.Fields(c.args))
		assert.Equal(t, c.want, strings.Join(todoAfterEnable(c.host, settings.OnNode("n1")), "; "))
	}
	assert.Equal(t, []string{"systemctl disable gpu-cmode-reset", "systemctl restart slurmd"}, todoAfterDisable(done)[:2])
	assert.Len(t, todoAfterDisable(hostFacts{}), 1)
}

package trusted

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func TestOnlyWhatRootAloneCanWriteIsTrusted(t *testing.T) {
	for name, c := range map[string]struct {
		facts
		fault string
	}{
		"root's":                    {facts{mode: 0o755}, ""},
		"its group may write":       {facts{mode: 0o775}, "has mode 0775"},
		"others may write":          {facts{mode: 0o757}, "has mode 0757"},
		"a user's":                  {facts{owner: 1004, mode: 0o555}, "owned by uid 1004"},
		"the caller's own":          {facts{owner: 1004, self: 1004, mode: 0o755}, ""},
		"/tmp, above":               {facts{mode: 0o1777, above: true}, ""},
		"/tmp itself":               {facts{mode: 0o1777}, "has mode 1777"},
		"an open directory above":   {facts{mode: 0o777, above: true}, "has mode 0777"},
		"a user's sticky one above": {facts{owner: 1004, mode: 0o1755, above: true}, "owned by uid 1004"},
	} {
		if err := checkFacts(c.facts); c.fault == "" {
			assert.NoError(t, err, name)
		} else {
			assert.ErrorContains(t, err, c.fault, name)
		}
	}
}

// tree has the directories good, open and open/below, and in each the file lib.
func tree(t *testing.T) string {
	root, err := filepath.EvalSymlinks(t.TempDir())
	require.NoError(t, err)
	require.NoError(t, os.Chmod(root, 0o755))
	for _, directory := range []string{"/good", "/open", "/open/below"} {
		require.NoError(t, os.Mkdir(root+directory, 0o755))
		require.NoError(t, os.WriteFile(root+directory+"/lib", nil, 0o644))
	}
	require.NoError(t, os.Chmod(root+"/open", 0o777))
	require.NoError(t, os.Symlink("good", root+"/to-good"))
	require.NoError(t, os.Symlink("open/below", root+"/to-below"))
	require.NoError(t, os.Symlink("../open/lib", root+"/good/link"))
	return root
}

func TestEveryDirectoryOfASearchPathIsChecked(t *testing.T) {
	root := tree(t)
	require.NoError(t, os.Remove(root+"/good/link"))
	safe, err := Directories([]string{root + "/open/missing", root + "/to-good/"})
	require.NoError(t, err)
	assert.Equal(t, []string{root + "/good"}, safe)
	for _, bad := range []string{"/open", "/open/below", "/to-below", "/good/../open"} {
		_, err := Directories([]string{root + "/good", root + bad})
		assert.ErrorContains(t, err, root+"/open must be writable by root alone", bad)
	}
}

func TestEveryFileThatTheLoaderMayFindIsChecked(t *testing.T) {
	for change, fault := range map[string]string{
		"chmod 666 lib":                                          "/good/lib",
		"ln -s ../open/lib other":                                "/open",
		"ln -s ../open/missing other":                            "/open",
		"ln -s ../sticky/missing/lib other":                      "/sticky",
		"ln -s ../good/lib ../open/hop; ln -s ../open/hop other": "/open",
		"mkdir -m 777 tls":                                       "/good/tls",
		"ln -s ../open/below x86_64":                             "/open",
		"install -Dm 666 lib glibc-hwcaps/x86-64-v3/lib":         "/good/glibc-hwcaps/x86-64-v3/lib",
		"mkdir -m 777 scratch":                                   "",
		"ln -s lib other; ln -s missing gone; ln -s loop loop":   "",
		"ln -s . tls":                                            "",
	} {
		root := tree(t)
		require.NoError(t, exec.Command("sh", "-ec", "umask 022; cd "+root+"; mkdir -m 1777 sticky; cd good; rm link; "+change).Run())
		if _, err := Directories([]string{root + "/good"}); fault == "" {
			assert.NoError(t, err, change)
		} else {
			assert.ErrorContains(t, err, root+fault+" must be writable by root alone", change)
		}
	}
}

func TestFileIsTrustedOnlyWithItsTargetAndAllAboveBoth(t *testing.T) {
	root := tree(t)
	path, err := Find([]string{root + "/missing", root + "/good", root + "/open"}, "lib")
	require.NoError(t, err)
	assert.Equal(t, root+"/good/lib", path)
	for directory, name := range map[string]string{"/open/below": "lib", "/good": "link"} {
		_, err = Find([]string{root + directory}, name)
		assert.ErrorContains(t, err, root+"/open must be writable by root alone", directory)
	}
	require.NoError(t, os.Chmod(path, 0o664))
	_, err = Find([]string{root + "/good"}, "lib")
	assert.ErrorContains(t, err, "lib must be writable by root alone")
}

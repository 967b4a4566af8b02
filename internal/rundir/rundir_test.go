package rundir

import (
	"os"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestDirectoryMustBeRootsAlone(t *testing.T) {
	const directory = unix.S_IFDIR
	for name, c := range map[string]struct {
		facts
		fault string
	}{
		"as we make it":          {facts{mode: directory | 0o700, parentMode: 0o755}, ""},
		"in a sticky parent":     {facts{mode: directory | 0o700, parentMode: 0o1777}, ""},
		"a group may enter":      {facts{mode: directory | 0o710}, "must have mode 0700, but has 0710"},
		"a group may write":      {facts{mode: directory | 0o720}, "must have mode 0700, but has 0720"},
		"others may read":        {facts{mode: directory | 0o704}, "must have mode 0700, but has 0704"},
		"a link":                 {facts{mode: unix.S_IFLNK | 0o700}, "must be a directory"},
		"a user's":               {facts{mode: directory | 0o700, owner: 1004}, "owned by uid 1004"},
		"a group may write /run": {facts{mode: directory | 0o700, parentMode: 0o775}, "/run must be writable by root alone"},
		"others may write /run":  {facts{mode: directory | 0o700, parentMode: 0o757}, "/run must be writable by root alone"},
	} {
		if err := Under("").checkFacts(c.facts); c.fault == "" {
			assert.NoError(t, err, name)
		} else {
			assert.ErrorContains(t, err, c.fault, name)
		}
	}
}

func created(t *testing.T) Dir {
	root := t.TempDir()
	require.NoError(t, os.Mkdir(root+"/run", 0o755))
	require.NoError(t, Under(root).Create())
	return Under(root)
}

type colour struct {
	Version int
	Name    string
}

func (c *colour) Valid() bool { return c.Name == "red" }

func TestFileThatCannotBeReadIsNeverTakenForAMissingOne(t *testing.T) {
	path := created(t).File("colour")
	found, err := Read(path, &colour{})
	require.NoError(t, err)
	assert.False(t, found)

	require.NoError(t, Write(path, &colour{1, "red"}))
	found, err = Read(path, &colour{})
	require.NoError(t, err)
	assert.True(t, found)

	for text, cause := range map[string]error{
		"": errDamaged, `{"version":1,"name":"re`: errDamaged, `{"name":"red"}`: errDamaged,
		`{"version":1,"name":"blue"}`: errDamaged, `{"version":99,"name":"red"}`: errNewer, `{"version":2,"name":7}`: errNewer,
	} {
		require.NoError(t, os.WriteFile(path, []byte(text), 0o600))
		_, err := Read(path, &colour{})
		assert.ErrorIs(t, err, cause, text)
		assert.ErrorContains(t, err, path)
	}
}

func TestStepIsLiveWhileAnyCopyOfItsLockIsOpen(t *testing.T) {
	dir, copied := created(t), -1
	require.NoError(t, dir.CreateStep("7.0.1", func(lock *os.File) (err error) {
		assert.Empty(t, dir.Steps(), "nobody may see the directory before slurmstepd has its lock")
		copied, err = unix.Dup(int(lock.Fd()))
		return err
	}))
	assert.Equal(t, []string{"7.0.1"}, dir.Steps())
	assert.True(t, dir.IsLive("7.0.1"))
	require.NoError(t, unix.Close(copied))
	assert.False(t, dir.IsLive("7.0.1"))
	assert.False(t, dir.IsLive("7.1.1"))

	require.NoError(t, os.Chmod(string(dir), 0o770))
	assert.Empty(t, dir.Steps(), "anyone could have made them")
}

func TestStepThatMayBeLiveCountsAsLive(t *testing.T) {
	dir := created(t)
	require.NoError(t, os.WriteFile(dir.Step("7.0.1"), nil, 0o600))
	require.NoError(t, os.Symlink("7.1.1", dir.Step("7.1.1")))
	for _, name := range []string{"7.0.1", "7.1.1"} {
		assert.True(t, dir.IsLive(name), "%s cannot be opened, but it is there", name)
	}
}

func TestJobHasOnlyItsOwnSteps(t *testing.T) {
	dir := created(t)
	for _, name := range []string{"1.0.a", "1.batch.a", "12.0.a", "21.1.a", "2.1.a"} {
		require.NoError(t, os.Mkdir(dir.Step(name), 0o700))
	}
	assert.ElementsMatch(t, []string{"1.0.a", "1.batch.a"}, dir.StepsOf(1))
}

func TestLockHasOneHolder(t *testing.T) {
	path := created(t).File("gpu0")
	unlock, err := Lock(path)
	require.NoError(t, err)
	_, err = TryLock(path)
	assert.ErrorIs(t, err, ErrBusy)
	unlock()
	_, err = TryLock(path)
	assert.NoError(t, err)
}

func TestOnlyAStepsNameIsUsedInAPath(t *testing.T) {
	for name, want := range map[string]bool{
		"4211.3.18f3a1c9a0b1c2d3":  true,
		".4211.3.18f3a1c9a0b1c2d3": false, // a directory that has no lock yet
		"4211.3/../../gpu0":        false,
		"4211.3\x00":               false,
		"4211":                     false,
		"..":                       false,
		"":                         false,
	} {
		assert.Equal(t, want, IsStepName(name), "%q", name)
	}
}

func TestAllThatWeMakeIsRootsAlone(t *testing.T) {
	defer unix.Umask(unix.Umask(0))
	dir := created(t)
	require.NoError(t, Write(dir.File("gpu0"), &colour{1, "red"}))
	require.NoError(t, dir.CreateStep("7.0.1", func(*os.File) error { return nil }))
	unlock, err := Lock(dir.File("gpu0"))
	require.NoError(t, err)
	unlock()
	for _, name := range []string{"", "steps", "steps/7.0.1", "gpu0", "gpu0.lock"} {
		info, err := os.Stat(dir.File(name))
		require.NoError(t, err)
		assert.Zero(t, info.Mode()&0o077, name)
	}
	require.NoError(t, os.Chmod(string(dir), 0o777))
	assert.Error(t, dir.Create())
}

func TestCheckLooksAtTheRealOwnerAndParent(t *testing.T) {
	dir := created(t)
	require.NoError(t, os.Chmod(dir.File(".."), 0o777))
	assert.ErrorContains(t, dir.Check(), "must be writable by root alone")
	if os.Geteuid() != 0 {
		t.Skip("the rest needs root, to give the directory to a user")
	}
	require.NoError(t, os.Chown(string(dir), 54321, 0))
	assert.ErrorContains(t, dir.Check(), "owned by uid 54321")
}

func TestNoLinkIsFollowed(t *testing.T) {
	dir := created(t)
	require.NoError(t, Write(dir.File("target"), &colour{1, "red"}))
	for _, name := range []string{"gpu0", "gpu0.new", "gpu0.lock"} {
		require.NoError(t, os.Symlink("target", dir.File(name)))
	}
	_, err := Read(dir.File("gpu0"), &colour{})
	assert.Error(t, err)
	assert.Error(t, Write(dir.File("gpu0"), &colour{1, "red"}))
	_, err = Lock(dir.File("gpu0"))
	assert.Error(t, err)

	require.NoError(t, os.Symlink(".", dir.Step("7.0.1")))
	assert.True(t, dir.IsLive("7.0.1"), "what cannot be opened may be live")
	require.NoError(t, os.Symlink("gpu_cmode", dir.File("../link")))
	assert.ErrorContains(t, Dir(dir.File("../link")).Check(), "not a link")
}

func TestOnlyPlainFilesAndNumbersAreRead(t *testing.T) {
	dir := created(t)
	for _, name := range []string{"gpu1", "gpu01", "gpu-2", "gpu3.lock", "4", "steps/.7.0.1", "steps/7.0.1"} {
		require.NoError(t, unix.Mkfifo(dir.File(name), 0o600))
	}
	numbers, err := Numbered(string(dir), "gpu")
	require.NoError(t, err)
	assert.Equal(t, []int{1}, numbers)
	assert.Equal(t, []string{"7.0.1"}, dir.Steps())
	_, err = readBytes(dir.File("gpu1"))
	assert.Equal(t, errDamaged, err)
}

func TestRoomMustDoForAJobWithAllGPUs(t *testing.T) {
	for name, c := range map[string]struct {
		info unix.Statfs_t
		room bool
	}{
		"enough":       {unix.Statfs_t{Blocks: 99, Bfree: 5, Files: 99, Ffree: 12}, true},
		"8 KB":         {unix.Statfs_t{Blocks: 99, Bfree: 2, Files: 99, Ffree: 99}, false},
		"a few inodes": {unix.Statfs_t{Blocks: 99, Bfree: 99, Files: 99, Ffree: 3}, false},
		"no limits":    {unix.Statfs_t{}, true},
	} {
		assert.Equal(t, c.room, hasRoom(c.info, 3), name)
	}
}

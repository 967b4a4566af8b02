package mps

import (
	"os"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// swaps is what the owner of /dev/shm can put in the place of our directory $D. $V is a directory of root's
// with the same entries as ours.
var swaps = map[string]string{
	"a link":             "ln -s $V $D",
	"a link to an empty": "mkdir $V/empty; ln -s $V/empty $D",
	"the user's":         "install -do 54321 $D",
	"another of root's":  "cp -a $V $D",
	"one open to all":    "install -dm 777 $D",
}

// swap renames the daemon's directory, and returns a function that describes what has taken its place.
func (n *node) swap(d Daemon, with string) (describe func() string) {
	n.t.Cleanup(func() { _ = os.RemoveAll(d.Directory + ".x") })
	set := "D=" + d.Directory + " V=" + n.root + "/victim; "
	n.shell(set + "mkdir -m 755 $V $V/pipes $V/logs; echo precious >$V/output; mv $D $D.x; " + with)
	return func() string { return n.shell(set + "find $D $V -printf '%p %U %m %s\\n' | sort") }
}

func TestDirectoryThatIsSwappedBeforeItIsOpenedIsRefused(t *testing.T) {
	for name, with := range swaps {
		n := newNode(t)
		d := n.order("7.0.a", 0).Daemon
		require.NoError(t, d.makeDirectory())
		describe := n.swap(d, with)
		before := describe()
		_, err := d.openNew()
		assert.ErrorContains(t, err, d.Directory, name)
		require.NoError(t, d.Stop(time.Minute, n.NvidiaPath, n.Log), "as after the helper was killed there")
		assert.Equal(t, before, describe(), name)
	}
}

func TestDirectoryThatIsSwappedAfterItIsOpenedIsStillTheOneThatRootWrites(t *testing.T) {
	for name, with := range swaps {
		n := newNode(t)
		d := n.order("7.0.a", 0).Daemon
		require.NoError(t, d.makeDirectory())
		dir, err := d.openNew()
		require.NoError(t, err)
		describe := n.swap(d, with)
		before := describe()
		output, err := dir.fill(d.User)
		require.NoError(t, err)
		require.NoError(t, output.Close())
		assert.Equal(t, before, describe(), name)
		assert.Equal(t, "0:711 54321:700 0:600 54321:700", n.shell("cd "+d.Directory+".x; stat -c %u:%a . logs output pipes | xargs"), name)

		n.shell("touch " + n.root + "/victim/pipes/control " + d.Directory + ".x/pipes/litter")
		assert.False(t, dir.hasSocket(), name)
		_ = d.removeDirectory(dir) // the name is no longer ours to remove
		dir.close()
		assert.Empty(t, n.shell("ls -A "+d.Directory+".x"), name)
		assert.Equal(t, "precious", n.shell("cat victim/output; test -e victim/pipes/control"), name)
	}
}

func TestStatusAndReleaseUseNothingThatHasTakenTheDirectorysPlace(t *testing.T) {
	for name, with := range swaps {
		n := newNode(t)
		d := n.hold("7.0.a", 0)
		describe := n.swap(d, with)
		before, calls := describe(), n.shell("cat calls")
		assert.True(t, n.Status(0, time.Minute).Silent, name)
		assert.Empty(t, n.release("7.0.a"), name)
		assert.False(t, runs(d.PID), name)
		assert.Equal(t, []string{before, calls}, []string{describe(), n.shell("cat calls")}, name)
	}
}

func TestEmptyDirectoryOfAKilledHelperIsRemoved(t *testing.T) {
	n := newNode(t)
	d := n.order("7.0.a", 0).Daemon
	require.NoError(t, d.makeDirectory())
	require.NoError(t, d.Stop(time.Minute, n.NvidiaPath, n.Log))
	assert.NoDirExists(t, d.Directory)
}

func TestUsersFilesAreNeverRemovedWithRootsRights(t *testing.T) {
	const invalid = 1<<32 - 1 // the kernel takes no such id, and does not say so
	for _, user := range []User{{UID: invalid, GID: 54321}, {UID: 54321, GID: invalid}} {
		n := newNode(t)
		n.shell("cd " + n.root + "; mkdir -m 770 pipes; touch pipes/precious")
		dir, err := os.Open(n.root)
		require.NoError(t, err)
		done := make(chan error)
		go func() { done <- Daemon{User: user}.emptyAsUser(int(dir.Fd()), "pipes") }()
		assert.ErrorContains(t, <-done, "cannot act as")
		assert.FileExists(t, n.root+"/pipes/precious")
		require.NoError(t, dir.Close())
	}
}

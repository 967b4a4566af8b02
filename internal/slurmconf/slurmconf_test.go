package slurmconf

import (
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

// etc writes files, given as name and text in turn, and returns their directory.
func etc(t *testing.T, files ...string) string {
	dir := t.TempDir()
	for i := 0; i < len(files); i += 2 {
		path := filepath.Join(dir, files[i])
		require.NoError(t, os.MkdirAll(filepath.Dir(path), 0o755))
		require.NoError(t, os.WriteFile(path, []byte(files[i+1]), 0o644))
	}
	return dir
}

func load(t *testing.T, slurmConf string, others ...string) *Conf {
	conf, err := Load(etc(t, append(others, "slurm.conf", slurmConf)...) + "/slurm.conf")
	require.NoError(t, err)
	return conf
}

func TestHostlistsExpand(t *testing.T) {
	for list, want := range map[string]string{
		"a[1-2,05],b":    "a1 a2 a05 b",
		"r[1-2]n[09-10]": "r1n09 r1n10 r2n09 r2n10",
		"a[2-1],b":       "",
		"a]":             "",
		"a[1":            "",
		"a[0-999999999]": "",
	} {
		names, err := Expand(list)
		assert.Equal(t, want, strings.Join(names, " "), list)
		assert.Equal(t, want == "", err != nil, list)
	}
}

func TestSlurmConfIsReadAsSlurmReadsIt(t *testing.T) {
	conf := load(t, "ClusterName=Big\r\nINCLUDE %c/*.conf # all\r\nPrologFlags=Alloc,\\\r\nrunINjob\r\n#PrologFlags=\r\n",
		"big/a.conf", "\tplugstackconfig = \"/my site/stack\"")
	assert.Equal(t, "/my site/stack", conf.Plugstack())
	assert.True(t, conf.Lists("prologflags", "RunInJob"))
	assert.False(t, conf.Lists("prologflags", "contain"))
}

func TestFileThatIncludesItselfIsAnError(t *testing.T) {
	path := etc(t, "self", "include self") + "/self"
	_, err := Load(path)
	assert.ErrorContains(t, err, "includes itself")
	_, err = ReadPlugstack(path)
	assert.ErrorContains(t, err, "includes itself")
}

func TestWhatIsOverALimitIsRefusedByName(t *testing.T) {
	for _, c := range []struct{ text, says string }{
		{"include /dev/zero", "/dev/zero: over the limit of 64 MiB"},
		{strings.Repeat("include many\n", 500), "over the limit of 200000 included files"},
		{strings.Repeat("a=b ", maxSettings+1), "slurm.conf: over the limit of 2000000 settings"},
		{"NodeName=n[1-99999999999]", "slurm.conf: a hostlist is over the limit of 262144 names"},
		{"NodeName=r[1-999]n[1-999]", "a hostlist is over the limit"},
		{"NodeName=n1 NodeHostname=" + strings.Repeat("x", 300) + "[1-9]", "over the limit of 255 bytes"},
		{strings.Repeat("NodeName=n[1-260000]\n", 1000), "slurm.conf: over the limit of 2000000 names"},
	} {
		_, err := Load(etc(t, "slurm.conf", c.text, "many", strings.Repeat("include none*\n", 500)) + "/slurm.conf")
		assert.ErrorContains(t, err, c.says)
		assert.ErrorAs(t, err, new(LimitError))
	}
	dir := etc(t, "slurm.conf", "", "cgroup.conf", "include /dev/zero")
	_, err := Load(dir + "/slurm.conf")
	assert.ErrorContains(t, err, "cannot read cgroup.conf: /dev/zero: over the limit")
	_, err = ReadPlugstack(dir + "/cgroup.conf")
	assert.ErrorContains(t, err, "/dev/zero: over the limit of 1 MiB")
}

func TestSiteOf50000NodesIsWithinTheLimits(t *testing.T) {
	var text strings.Builder
	for i := range 50000 {
		fmt.Fprintf(&text, "NodeName=n%d NodeHostname=h%[1]d NodeAddr=a%[1]d CPUs=64 Sockets=2 RealMemory=512000 Features=a,b Gres=gpu:%d\n", i, i%8+1)
	}
	assert.Equal(t, 8, load(t, text.String()).Node("n49999").Count("gpu"))
}

func TestFIFOIsRefusedByNameAndNotWaitedFor(t *testing.T) {
	dir := etc(t, "stack", "include fifo", "wild", "include f*", "slurm.conf", "", "masked", "include /dev/null")
	require.NoError(t, unix.Mkfifo(dir+"/fifo", 0o600))
	require.NoError(t, os.Symlink("fifo", dir+"/cgroup.conf"))
	for _, writer := range []bool{false, true} {
		if writer { // which writes nothing
			file, err := os.OpenFile(dir+"/fifo", os.O_RDWR, 0)
			require.NoError(t, err)
			t.Cleanup(func() { _ = file.Close() })
		} else {
			_, err := Load(dir + "/slurm.conf")
			assert.ErrorContains(t, err, "cgroup.conf is a FIFO")
		}
		for _, name := range []string{"/stack", "/wild"} {
			_, err := ReadPlugstack(dir + name)
			assert.ErrorContains(t, err, dir+"/fifo is a FIFO", name)
		}
	}
	_, err := ReadPlugstack(dir + "/masked")
	assert.NoError(t, err)
}

func TestNodeMayHaveShardsUnlessShownNotTo(t *testing.T) {
	conf := load(t, `GresTypes=gpu,shard,mps
		NodeName=whole[01-02] Gres=gpu:a100:4
		NodeName=DEFAULT Gres=gpu:4,Shard:8
		NodeName=inherits
		NodeName=overrides Gres=gpu:4
		NodeName=mps Gres=gpu:1,mps:100`)
	for node, shares := range map[string]bool{"whole02": false, "inherits": true, "overrides": false, "mps": true, "dynamic": true} {
		assert.Equal(t, shares, conf.Node(node).Count("shard")+conf.Node(node).Count("mps") > 0, node)
	}
	assert.Zero(t, load(t, "GresTypes=gpu").Node("dynamic").Count("shard"))
}

func TestHostIsFoundByItsNodeHostname(t *testing.T) {
	conf := load(t, "NodeName=n[1-2] NodeHostname=gpu[8-9]\nNodeName=plain")
	assert.Equal(t, []string{"n2", "plain", ""}, []string{conf.NodeOf("gpu9.cluster"), conf.NodeOf("plain"), conf.NodeOf("n1")})
}

func TestNodeHasItsCountsAndSlurmsLimits(t *testing.T) {
	for gres, count := range map[string]int{
		"gpu": 1, "GPU:4": 4, "gpu:a100": 1, "gpu:a:2,gpu:1g.5gb:7,gpux:9": 9, "gpu:no_consume:4": 4, "shard:1K": 0,
		"gpu:4(S:0)": 4, "gpu:a:2(S:0,2),gpu:b:2(S:1-3)": 4, "gpu:1K": 1024, "gpu:2080ti:2": 2, "gpu:k80": 1, "gpumem:no_consume:24G,gpu:4": 4,
	} {
		assert.Equal(t, count, load(t, "NodeName=n1 Gres="+gres).Node("n1").Count("gpu"), gres)
	}
	assert.Equal(t, Node{Dynamic: true, Linear: true, StepLimit: time.Minute, MessageTimeout: 10 * time.Second, GresConf: GresConf{Missing: true}}, load(t, "").Node("n1"))
	assert.Equal(t, Node{Listed: true, Constrained: true, Contained: true, StepLimit: 180 * time.Second, MessageTimeout: 10 * time.Second, EpilogLimit: 20 * time.Second, GresConf: GresConf{Missing: true}},
		load(t, "NodeName=n1\nSelectType=select/cons_tres\nPrologFlags=Alloc,X11\nTaskPlugin=affinity,cgroup\nunkillablesteptimeout=180\nEpilogTimeout=20\nPrologEpilogTimeout=90",
			"cgroup.conf", "ConstrainDevices=YES\r\n").Node("n1"))
}

func TestNestedIncludeFollowsTheRuleOfItsSlurm(t *testing.T) {
	defer func(built string) { slurmVersion = built }(slurmVersion)
	files := []string{"d/outer", "Include both\nInclude near\nInclude d/far", "both", "A=top", "d/both", "A=near", "d/near", "B=1", "d/far", "C=1"}
	for built, want := range map[string]string{"22.05": "near11", "23.02": "top11", "26.05": "top11"} {
		slurmVersion = built
		conf := load(t, "Include d/outer", files...)
		assert.Equal(t, want, conf.Get("a")+conf.Get("b")+conf.Get("c"), built)
	}
	_, err := Load(etc(t, "slurm.conf", "Include none") + "/slurm.conf")
	assert.ErrorContains(t, err, "includes none, which does not exist")
}

func TestPlugstackIsReadAsSlurmReadsIt(t *testing.T) {
	dir := etc(t, "stack", "# site\r\n\r\ninclude\td/*.conf\nREQUIRED x.so\ninclude d/*.conf\r\n",
		"d/a.conf", "  optional\ta.so k=v # why\nrequired b.so k=v\r\n", "d/.hidden.conf", "required hidden.so")
	stack, err := ReadPlugstack(dir + "/stack")
	require.NoError(t, err)
	assert.Equal(t, []Plugin{
		{dir + "/d/a.conf", 1, false, false, "a.so", []string{"k=v"}, []string{"d/*.conf"}},
		{dir + "/d/a.conf", 2, false, true, "b.so", []string{"k=v\r"}, []string{"d/*.conf"}},
	}, stack.Plugins)
	require.Len(t, stack.Ignored, 3)
	assert.Contains(t, stack.Ignored[0], "stack:2: the line holds only a CR")
	assert.Contains(t, stack.Ignored[1], `stack:4: Slurm ignores "REQUIRED x.so"`)
	assert.Contains(t, stack.Ignored[2], "stack:5: the include matches nothing")
}

func TestConfiglessNodesGetOnlyPlainIncludesAndOnlyFrom2302(t *testing.T) {
	defer func(built string) { slurmVersion = built }(slurmVersion)
	for _, slurmVersion = range []string{"22.05", "23.02"} {
		assert.Equal(t, slurmVersion == "23.02", IsSent("gpu.conf"))
		for _, name := range []string{"*.conf", "d/gpu.conf", "/etc/slurm/gpu.conf", "gpu[0-9].conf"} {
			assert.False(t, IsSent(name), name)
		}
	}
}

func FuzzSlurmConf(f *testing.F) {
	for _, seed := range []string{"NodeName=a[1-3],b Gres = \"gpu:1\" \\\n x=\\#y # z", "=\"", "a=[[1]],[9-1]", "a=[0-4294967295]"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		for logical := range logicalLines(text) {
			require.NotContains(t, logical, "\n")
			for _, s := range parseLine(logical) {
				require.NotContains(t, s.key, "=")
				names, _ := Expand(s.value)
				require.LessOrEqual(t, len(names), MaxNames)
			}
		}
	})
}

func TestNoConsumeBelongsToOneGresOfTheList(t *testing.T) {
	for gres, want := range map[string]bool{
		"gpu:no_consume:4": true, "gpu:a100:No_Consume:4": true, "gpu:4,gpumem:no_consume:24G": false, "gpumem:no_consume:24G,gpu:4": false,
	} {
		assert.Equal(t, want, Node{Gres: gres}.NoConsume(), gres)
	}
}

func TestOnlyAnOldSlurmWithoutTopologyMixesShardsAndWholeGPUs(t *testing.T) {
	const plain = "Name=gpu File=/dev/nvidia0"
	for _, c := range []struct {
		version, gres, gresConf string
		mixes                   bool
	}{
		{"22.05.8", "gpu:1,shard:4", plain, true},
		{"23.11.4", "gpu:1,shard:4", plain, true},
		{"23.11.5", "gpu:1,shard:4", plain, false},
		{"23.11.10", "gpu:1,shard:4", plain, false},
		{"24.05.0", "gpu:1,shard:4", plain, false},
		{"22.05.8", "gpu:1", plain, false},
		{"22.05.8", "gpu:1,shard:4", plain + " Type=a100", false},
		{"22.05.8", "gpu:1,shard:4", plain + " Cores=0-3", false},
		{"22.05.8", "gpu:1,shard:4", "AutoDetect=nvml", false},
		{"22.05.8", "gpu:1,shard:4", "AutoDetect=nvml\nNodeName=n1 AutoDetect=off " + plain, true},
		{"22.05.8", "gpu:1,shard:4", "NodeName=n2 Type=a100 " + plain + "\nNodeName=n1 " + plain, true},
	} {
		node := load(t, "NodeName=n1 Gres="+c.gres, "gres.conf", c.gresConf).Node("n1")
		node.Version = c.version
		assert.Equal(t, c.mixes, node.MixesShardsAndWholeGPUs(), c)
	}
}

func TestEmptyValueCancelsAnEarlierOne(t *testing.T) {
	conf := load(t, `PrologFlags=contain
		PrologFlags=""
		NodeName=DEFAULT Gres=gpu:4
		NodeName=cancels Gres=""
		NodeName=inherits
		NodeName=DEFAULT Gres=""
		NodeName=later`)
	for node, count := range map[string]int{"cancels": 0, "inherits": 4, "later": 0} {
		assert.Equal(t, count, conf.Node(node).Count("gpu"), node)
	}
	assert.False(t, conf.Node("later").Contained)
}

func TestIncludeWithoutAStarIsNoPattern(t *testing.T) {
	assert.Equal(t, "a", load(t, "Include rack[1].conf", "rack[1].conf", "ClusterName=a").Get("clustername"))
}

func TestGPUsHaveNoDevicesOnlyIfGresConfShowsIt(t *testing.T) {
	plain := etc(t, "gpu0", "", "gpu1", "")
	for gres, want := range map[string]bool{
		"Name=gpu File=" + plain + "/gpu[0-1]":                   true,
		"Name=gpu File=" + plain + "/gpu0,/dev/null":             false,
		"Name=gpu File=" + plain + "/gpu[1-2]":                   false,
		"AutoDetect=nvml\nName=gpu File=" + plain + "/gpu0":      false,
		"AutoDetect=nvml\nName=gpumem Count=24G Flags=CountOnly": false,
	} {
		node := load(t, "PrologFlags=contain\nNodeName=n1 Gres=gpu:2", "gres.conf", gres).Node("n1")
		assert.Equal(t, []bool{want, !want}, []bool{node.GresConf.NoDevices, node.PrologKnowsGPUs()}, gres)
	}
}

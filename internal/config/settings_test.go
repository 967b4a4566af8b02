package config_test

import (
	"os"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/internal/config"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/slurmconf"
)

var allModes = []nvidia.Mode{nvidia.Shared, nvidia.Exclusive, nvidia.Prohibited}

func parse(t *testing.T, args string) config.Settings {
	settings, err := config.Parse(strings.Split(args, " "))
	require.NoError(t, err, args)
	return settings
}

func TestValuesAreReadInAnyLetterCase(t *testing.T) {
	for text, want := range map[string]nvidia.Mode{
		"shared": nvidia.Shared, "Exclusive": nvidia.Exclusive, "EXCLUSIVE_PROCESS": nvidia.Exclusive, "proHIBited": nvidia.Prohibited,
	} {
		request, err := parse(t, "").Request(text)
		require.NoError(t, err)
		assert.Equal(t, want, request.Mode)
	}
}

func TestRefusalOffersOnlyWhatTheSiteAllows(t *testing.T) {
	for text, want := range map[string]string{
		"Prohibited": `this site does not allow mode "Prohibited": use shared or exclusive`,
		"previous":   `unknown mode "previous": use shared or exclusive`,
		"0":          `unknown mode "0" (tools disagree on what the numbers mean): use shared or exclusive`,
	} {
		_, err := parse(t, "allow=shared,exclusive_process,shared").Request(text)
		assert.EqualError(t, err, want)
	}
}

func TestArgumentsMeanWhatTheySeemTo(t *testing.T) {
	type values struct {
		mode    config.Default
		timeout time.Duration
		drain   bool
	}
	for args, want := range map[string]values{
		"":                                      {config.Previous, 30 * time.Second, false},
		"Default=SHARED timeout=5 drain=true\r": {"shared", 5 * time.Second, true},
		"default=previous timeout=45s drain=No": {config.Previous, 45 * time.Second, false},
		"TIMEOUT=2M drain=1 \r":                 {config.Previous, 2 * time.Minute, true},
		"timeout=1.5":                           {config.Previous, 1500 * time.Millisecond, false},
	} {
		s := parse(t, args)
		assert.Equal(t, want, values{s.Default, s.Timeout, s.Drain}, args)
	}
}

func TestBadArgumentIsNamedWithWhatWouldWork(t *testing.T) {
	for arg, advice := range map[string]string{
		"defualt=shared":                  "use default=, allow=, timeout=, drain=, node_default=, node_allow=, partition_default= or nvidia_path=",
		"default":                         "use default=shared, exclusive, prohibited or previous",
		"default=default":                 "use default=shared",
		"allow=":                          "as in allow=shared,exclusive",
		"allow=shared,":                   "with commas and no spaces",
		"timeout=0":                       "use 1 to 3600 seconds",
		"timeout=-5":                      "use 1 to 3600 seconds",
		"timeout=3601":                    "use 1 to 3600 seconds",
		"timeout=":                        "use 1 to 3600 seconds",
		"node_default=shared":             "as in node_default=shared:n[1,7-9]",
		"node_default=n1:shared":          "as in node_default=",
		"node_default=shared:n[1-":        "as in node_default=",
		"node_default=shared:n1,":         "as in node_default=",
		"node_default=shared:'n1'":        "as in node_default=",
		"node_default=shared:n[1-999999]": "over the limit of 262144 names",
		"node_allow=shared":               "as in node_allow=shared,mps:n[1,7-9]",
		"node_allow=n1:shared":            "as in node_allow=",
		"node_allow=shared,none:n1":       "as in node_allow=",
		"node_allow=shared:":              "as in node_allow=",
		"node_default=mps:n1":             "as in node_default=",
		"partition_default=previous:a":    "as in partition_default=",
		"partition_default=shared:":       "as in partition_default=",
		"partition_default=mps:a":         "mps cannot be a default",
		"nvidia_path=lib":                 "give full paths",
		"nvidia_path=/a::/b":              "give full paths",
		"drain=maybe":                     "use drain=yes or drain=no",
	} {
		_, err := config.Parse([]string{arg})
		assert.ErrorContains(t, err, `bad argument "`+arg+`"`)
		assert.ErrorContains(t, err, advice)
	}
	_, err := config.Parse([]string{"drain=no", "Drain=yes"})
	assert.ErrorContains(t, err, "given twice")
}

func TestDefaultsKeepTheLetterCaseOfNames(t *testing.T) {
	s := parse(t, "Node_Default=Shared:n[1,7-9],Gpu01 node_default=previous:n2 default=prohibited node_default=shared:n1 "+
		"partition_default=SHARED:Viz,a partition_default=exclusive:viz NVIDIA_PATH=/opt/NV:/b\r")
	for node, want := range map[string]nvidia.Mode{
		"n1": nvidia.Shared, "n8": nvidia.Shared, "Gpu01": nvidia.Shared, "n2": "previous", "gpu01": nvidia.Prohibited, "n01": nvidia.Prohibited,
	} {
		assert.Equal(t, string(want), string(s.OnNode(node).Default), node)
	}
	assert.Equal(t, map[string]nvidia.Mode{"Viz": nvidia.Shared, "a": nvidia.Shared, "viz": nvidia.Exclusive}, s.Partitions)
	assert.Equal(t, []string{"/opt/NV", "/b"}, s.NvidiaPath)
}

func TestArgumentsThatContradictEachOtherAreAnError(t *testing.T) {
	for args, cause := range map[string]string{
		"node_default=shared:n[1-3] node_default=exclusive:n3":            `"n3" already has another default`,
		"partition_default=shared:a partition_default=exclusive:a":        `"a" already has another default`,
		"node_default=shared:n[1-200000] node_default=shared:m[1-200000]": "together are over the limit of 262144 nodes",
		"node_allow=shared:n[1-3] node_allow=mps:n3":                      `"n3" already has another list`,
		"partition_default=prohibited:a allow=shared":                     "allow= does not list prohibited",
	} {
		_, err := config.Parse(strings.Fields(args))
		assert.ErrorContains(t, err, cause)
	}
}

func TestMPSIsARequestForExclusiveThatTheSiteMustAllow(t *testing.T) {
	_, err := parse(t, "").Request("mps")
	assert.EqualError(t, err, `this site does not allow mode "mps": use shared, exclusive or prohibited`)
	request, err := parse(t, "allow=shared,MPS").Request("Mps")
	require.NoError(t, err)
	assert.Equal(t, config.Request{Mode: nvidia.Exclusive, MPS: true}, request)
	_, err = parse(t, "allow=shared,mps").Request("exclusive")
	assert.ErrorContains(t, err, "use shared or mps")
}

func TestNodeAllowGivesItsNodesTheirOwnList(t *testing.T) {
	const pilot, except = "allow=none Node_Allow=MPS,shared:n[1-2] node_allow=shared:n3\r", "node_allow=:n1 node_allow=none:n2"
	for _, c := range []struct{ args, node, request, refusal string }{
		{pilot, "n1", "mps", ""},
		{pilot, "", "mps", ""},
		{pilot, "", "exclusive", `this site does not allow mode "exclusive": use shared or mps`},
		{pilot, "n3", "mps", `this node does not allow mode "mps", which is allowed on n[1-2]: run there, or use shared`},
		{pilot, "N1", "shared", `this node does not allow mode "shared", which is allowed on n[1-2],n3: run there, or use no mode`},
		{"allow= node_allow=shared:n1", "n1", "shared", ""},
		{except, "n3", "shared", ""},
		{except, "n2", "shared", `this node does not allow mode "shared", which is allowed on all nodes but n1,n2: run there, or use no mode`},
		{"allow=none", "", "shared", `this site does not allow mode "shared": use no mode`},
	} {
		if _, err := parse(t, c.args).OnNode(c.node).Request(c.request); c.refusal == "" {
			assert.NoError(t, err, c)
		} else {
			assert.EqualError(t, err, c.refusal)
		}
	}
}

func TestNodeHasNoDefaultThatItDoesNotAllow(t *testing.T) {
	s := parse(t, "default=exclusive partition_default=shared:viz allow=none node_allow=shared:n1 node_allow=mps:n2 node_default=prohibited:n3")
	on := func(node string) []nvidia.Mode {
		there := s.OnNode(node)
		return []nvidia.Mode{nvidia.Mode(there.Default), there.Partitions["viz"]}
	}
	assert.Equal(t, []nvidia.Mode{"previous", ""}, on("n3"))
	assert.Equal(t, []nvidia.Mode{nvidia.Exclusive, ""}, on("n2"))
	assert.Equal(t, []nvidia.Mode{nvidia.Exclusive, nvidia.Shared}, on("n1"))
}

func TestNameThatSlurmDoesNotHaveGetsAWarning(t *testing.T) {
	path := t.TempDir() + "/slurm.conf"
	s := parse(t, "node_default=shared:n1,N1 node_allow=mps:n[2-3],DEFAULT partition_default=shared:gpu,gpus")
	for more, want := range map[string]string{
		"":               `^node_default= names "N1", but.*\nnode_allow= names "DEFAULT", "n3", but.*\npartition_default= names "gpus", but.*$`,
		"MaxNodeCount=9": `^partition_default= names "gpus", but.*$`,
	} {
		require.NoError(t, os.WriteFile(path, []byte("NodeName=DEFAULT\nNodeName=n[1-2]\nPartitionName=gpu Nodes=n3\n"+more), 0o644))
		conf, err := slurmconf.Load(path)
		require.NoError(t, err)
		assert.Regexp(t, want, strings.Join(s.UnknownNames(conf), "\n"))
	}
}

func TestTypoKeepsTheOtherArguments(t *testing.T) {
	settings, err := config.Parse([]string{"timeout=soon", "default=shared"})
	require.Error(t, err)
	assert.EqualValues(t, nvidia.Shared, settings.Default)
	assert.Equal(t, 30*time.Second, settings.Timeout)
}

func requireShortPlainLine(t *testing.T, err error) {
	require.Regexp(t, `^[ -~]{1,500}$`, err.Error())
}

func FuzzValue(f *testing.F) {
	for _, seed := range []string{"shared", "Exclusive_Process", "", "default", "3", "%s%n\n\x1b[2J", "\xff", strings.Repeat("\x00", 5000)} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, text string) {
		request, err := parse(t, "").Request(text)
		if err != nil {
			requireShortPlainLine(t, err)
			return
		}
		require.Contains(t, allModes, request.Mode)
		require.Contains(t, strings.ToLower(text), string(request.Mode))
	})
}

func FuzzArguments(f *testing.F) {
	for _, seed := range []string{"default=previous allow=shared timeout=30s drain=true\r", "= == a=\x00", "timeout=9999999999h", "timeout=..", "allow=,,", "node_default=shared:a[1-9][2,],b partition_default=mps:"} {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, args string) {
		settings, err := config.Parse(strings.Split(args, " "))
		if err != nil {
			requireShortPlainLine(t, err)
		}
		require.Contains(t, allModes, settings.Default.Or(nvidia.Shared))
		require.GreaterOrEqual(t, settings.Timeout, time.Second)
		require.LessOrEqual(t, settings.Timeout, time.Hour)
	})
}

func TestStrictDefaultDoesNotApplyToANodeWithShardsUnlessItIsNamed(t *testing.T) {
	for args, want := range map[string]config.Default{
		"": "previous", "default=exclusive": "previous", "default=prohibited": "previous", "default=shared": "shared",
		"default=exclusive node_default=exclusive:n2": "previous", "node_default=exclusive:n1": "exclusive",
		"node_default=exclusive:n1 node_allow=none:n1": "previous",
	} {
		assert.Equal(t, want, parse(t, args).OnNode("n1").DefaultWithShards(), args)
	}
}

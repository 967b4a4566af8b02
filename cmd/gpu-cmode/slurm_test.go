package main

import (
	"testing"

	"github.com/stretchr/testify/assert"
)

func TestSlurmdLacksThePluginOnlyIfNoneOfItsProcessesHasIt(t *testing.T) {
	const with, without, unreadable = "/usr/sbin/slurmd\n/usr/lib/slurm/gpu_cmode.so\n", "/usr/sbin/slurmd\n", ""
	for _, c := range []struct {
		maps  []string
		lacks bool
	}{
		{nil, false},
		{[]string{with}, false},
		{[]string{without}, true},
		{[]string{unreadable}, false},
		{[]string{with, without}, false},
		{[]string{without, with}, false},
		{[]string{without, unreadable}, true},
		{[]string{without + "/usr/lib/slurm/gpu_cmode_audit.so\n"}, true},
	} {
		assert.Equal(t, c.lacks, lackPlugin(c.maps, new(site).isOurFile), "%q", c.maps)
	}
}

func TestJobOfAPrologOrEpilogDoesNotCountAsRunning(t *testing.T) {
	for script, want := range map[string][]uint32{"": {7, 8}, "prolog_task": {7, 8}, "prolog_slurmd": {8}, "epilog_slurmd": {8}} {
		assert.Equal(t, want, jobsIn("7\nsqueue: a warning\n"+jobInTitle("slurmstepd: [8.extern]\x00")+"\n"+jobInTitle("/usr/sbin/slurmstepd\x00infinity"), script, "7"))
	}
}

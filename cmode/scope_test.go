package cmode

import (
	"fmt"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"gpu_cmode/internal/config"
	"gpu_cmode/internal/fence"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/slurmconf"
)

func TestWhichGPUsARequestIsAbout(t *testing.T) {
	node := func(gres string) slurmconf.Node {
		return slurmconf.Node{Listed: true, Gres: gres, Version: "22.05.8"}
	}
	plain, shards := node("gpu:2"), node("gpu:2,shard:8")
	typed := shards
	typed.GresConf.HasTopology = true
	open, fenced, none := fence.Fence{Usable: []int{0, 1}}, fence.Fence{Usable: []int{1}, Denied: []int{0}}, fence.Fence{Denied: []int{0, 1}}
	shared, prohibited := config.Request{Mode: nvidia.Shared}, config.Request{Mode: nvidia.Prohibited}
	option, variable := Ask{Request: shared}, Ask{Request: shared, Source: FromVariable}
	inherited, differs := Ask{Request: shared, Source: FromVariable, Outer: shared}, Ask{Request: prohibited, Source: FromVariable, Outer: shared}
	jobs := Ask{Request: shared, Source: FromJob}
	ofJob := func(list string) Grant { return Grant{OfJob: func(time.Duration) (string, error) { return list, nil }} }
	unknown := Grant{OfJob: func(time.Duration) (string, error) { return "", assert.AnError }}

	for name, c := range map[string]struct {
		ask   Ask
		grant Grant
		node  slurmconf.Node
		tasks fence.Fence
		want  scope
		doubt string
	}{
		"Slurm lists its GPUs":        {inherited, Grant{list: "1"}, plain, fenced, scope{list: "1"}, ""},
		"a second terminal":           {jobs, Grant{list: "1"}, plain, fenced, scope{list: "1", yields: true}, ""},
		"it can open no GPU":          {option, Grant{}, plain, none, scope{none: true}, ""},
		"--exclusive":                 {option, ofJob("0,1"), plain, open, scope{list: "0,1"}, ""},
		"the ranks of mpirun":         {inherited, ofJob("0,1"), plain, open, scope{list: "0,1", yields: true}, ""},
		"a variable of its own":       {differs, ofJob("0,1"), plain, open, scope{list: "0,1"}, ""},
		"--gres=none":                 {inherited, ofJob("1"), plain, open, scope{list: "1", yields: true, optional: true}, ""},
		"--gres=none with the option": {option, ofJob("1"), plain, open, scope{list: "1"}, ""},
		"a CPU job with the option":   {option, ofJob(""), plain, open, scope{}, "add --gres"},
		"a CPU job that inherits":     {variable, ofJob(""), plain, open, scope{none: true}, ""},
		"the controller is silent":    {variable, unknown, plain, open, scope{}, "Slurm does not say"},
		"the job-wide mode":           {Ask{Request: shared, JobWide: true}, ofJob("1"), plain, fenced, scope{list: "1"}, ""},
		"that of a CPU job":           {Ask{Request: shared, JobWide: true}, ofJob(""), plain, open, scope{none: true}, ""},
		"a spare file, and a fence":   {variable, unknown, plain, fenced, scope{none: true}, ""},

		"a shard":                        {option, Grant{list: "1", shard: true}, typed, fenced, scope{list: "1"}, shardVar},
		"gres/mps without a list":        {variable, Grant{mps: true}, node("gpu:2,mps:200"), fenced, scope{}, mpsVar},
		"a whole GPU beside shards":      {option, Grant{list: "1"}, typed, fenced, scope{list: "1"}, ""},
		"the same, without Type=":        {option, Grant{list: "1"}, shards, fenced, scope{list: "1"}, "Type= or Cores="},
		"--exclusive beside shards":      {option, ofJob("0,1"), typed, open, scope{list: "0,1"}, "other jobs may share"},
		"a CPU job beside shards":        {variable, ofJob(""), typed, open, scope{none: true}, ""},
		"no_consume, and a forged list":  {variable, Grant{list: "1"}, node("gpu:no_consume:2"), open, scope{}, "no_consume"},
		"no_consume of another resource": {option, Grant{list: "1"}, node("gpu:2,gpumem:no_consume:24G"), open, scope{list: "1"}, ""},
		"no GRES, and a forged list":     {variable, Grant{list: "1"}, node(""), open, scope{}, "does not assign"},
	} {
		got := scopeOf(c.ask, c.grant, c.node, c.tasks, func() (string, error) { return c.grant.OfJob(0) })
		if c.doubt == "" {
			assert.Nil(t, got.doubt, name)
		} else {
			assert.Contains(t, fmt.Sprint(got.doubt), c.doubt, name)
		}
		got.doubt = nil
		assert.Equal(t, c.want, got, name)
	}
}

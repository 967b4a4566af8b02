package main

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/cmode"
	"gpu_cmode/internal/config"
	"gpu_cmode/internal/inventory"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/slurmconf"
)

func TestWhatAnOrdinaryJobWouldGet(t *testing.T) {
	noDeviceCgroup := func(n *idleNode) { n.Slurm.Constrained = false }
	twoModels := func(n *idleNode) { n.GPUs[1].Model = "faster" }
	mig := func(n *idleNode) { n.GPUs[1].MIG = true }
	display := func(n *idleNode) { n.Slurm.Gres, n.Gres.Devices = "gpu:1", []int{1} }
	linear := func(n *idleNode) { n.Slurm.Linear = true }
	gres := func(text string) func(*idleNode) { return func(n *idleNode) { n.Slurm.Gres = text } }
	detected := func(n *idleNode) { n.Slurm.GresConf.AutoDetect, n.Gres = "nvml", inventory.Gres{} }
	noDriver := func(n *idleNode) {
		n.GPUs, n.Files.Devices, n.Gres.Devices = nil, nil, []int{inventory.NoCard, inventory.NoCard}
	}
	amd := func(n *idleNode) { n.Files.Others, n.Files.HasNVIDIA = []string{"/dev/kfd"}, false }
	type changes []func(*idleNode)
	for name, c := range map[string]struct {
		changes     changes
		allow, want string // want has each refusal's request and the site's advice
	}{
		"the usual node":                   {nil, "", "^$"},
		"no device cgroup":                 {changes{noDeviceCgroup}, "", "^$"},
		"two models":                       {changes{twoModels}, "", "^$"},
		"two models, no device cgroup":     {changes{twoModels, noDeviceCgroup}, "", "^shared: set TaskPlugin[^;]*;$"},
		"only the default's mode":          {changes{twoModels, noDeviceCgroup}, "allow=exclusive", "^$"},
		"MIG":                              {changes{mig}, "", "^exclusive: ;$"},
		"MIG, no device cgroup":            {changes{mig, noDeviceCgroup}, "allow=shared", "^shared: set TaskPlugin"},
		"a display card":                   {changes{display}, "", "^$"},
		"a display card, no device cgroup": {changes{display, noDeviceCgroup}, "", "^shared: set TaskPlugin"},
		"AutoDetect":                       {changes{detected}, "", "^$"},
		"AutoDetect finds more":            {changes{detected, gres("gpu:1")}, "", "^shared: gres.conf must name the cards"},
		"no_consume":                       {changes{gres("gpu:no_consume:2")}, "", "^shared: take no_consume out"},
		"gres/mps":                         {changes{gres("gpu:2,mps:200")}, "allow=shared,mps", "^mps: take mps out"},
		"select/linear":                    {changes{linear}, "", "^$"},
		"select/linear, no device cgroup":  {changes{linear, noDeviceCgroup}, "", "^shared: set SelectType"},
		"cards bound to vfio":              {changes{noDriver}, "", "^shared: correct File="},
		"another vendor":                   {changes{noDriver, amd}, "", "^exclusive: ;$"},
	} {
		node := idleNode{Inventory: inventory.Inventory{
			Slurm: slurmconf.Node{Listed: true, Constrained: true, Gres: "gpu:2"}, AskedDriver: true,
			Files: inventory.Files{Devices: []int{0, 1}, HasNVIDIA: true}, Gres: inventory.Gres{Devices: []int{0, 1}, NamesAll: true},
		}}
		for i := range 2 {
			node.GPUs = append(node.GPUs, nvidia.GPU{Device: i, Index: i, UUID: fmt.Sprint("GPU-", i)})
			node.statuses = append(node.statuses, cmode.Status{GPU: node.GPUs[i], Mode: nvidia.Prohibited, Idle: nvidia.Exclusive})
		}
		for _, change := range c.changes {
			change(&node)
		}
		settings, err := config.Parse(strings.Fields(c.allow))
		require.NoError(t, err)
		got := ""
		for _, r := range node.refusals(settings) {
			got += fmt.Sprintf("%s: %s;", r.request, r.SiteAdvice)
		}
		assert.Regexp(t, c.want, got, name)
	}
}

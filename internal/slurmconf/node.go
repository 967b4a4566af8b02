package slurmconf

import (
	"cmp"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"time"
)

// Node is what Slurm's configuration says about one node. The zero value knows nothing.
type Node struct {
	Listed                 bool   // Gres is the node's own, from slurm.conf or else from the controller
	Dynamic                bool   // slurm.conf does not have it
	Linear                 bool   // the site has select/linear
	Gres                   string // as in "gpu:a100:4,shard:8"; for a dynamic node, GresTypes
	Constrained            bool   // Slurm has ConstrainDevices=yes and task/cgroup
	Contained              bool   // PrologFlags has contain, or a flag that implies it
	StepLimit, EpilogLimit time.Duration
	MessageTimeout         time.Duration // after which squeue gives up
	GresConf               GresConf
	Version                string // of the running Slurm, as in "23.11.4". The caller sets it.
	Err                    error  // why slurm.conf cannot be read, so that nothing else is known. The caller sets it.
}

// Node describes a node. Its limits are those after which Slurm drains it; 0 is none.
func (c *Conf) Node(name string) Node {
	seconds := func(text string) time.Duration {
		n, _ := strconv.ParseUint(text, 10, 16)
		return time.Duration(n) * time.Second
	}
	node := Node{
		Gres:           c.Get("grestypes"),
		Constrained:    c.constrained && strings.Contains(c.Get("taskplugin"), "cgroup"),
		Contained:      c.Lists("prologflags", "contain") || c.Lists("prologflags", "x11"),
		StepLimit:      seconds(cmp.Or(c.Get("unkillablesteptimeout"), "60")),
		MessageTimeout: seconds(cmp.Or(c.Get("messagetimeout"), "10")),
		EpilogLimit:    seconds(cmp.Or(c.Get("epilogtimeout"), c.Get("prologepilogtimeout"))),
	}
	node.Linear = c.Get("selecttype") == "select/linear" || c.Get("selecttype") == "" && slurmVersion < "23.11"
	inherited := ""
	for _, l := range c.lines {
		if strings.EqualFold(l.Get("nodename"), "default") {
			inherited = l.getOr("gres", inherited)
		} else if slices.Contains(l.Names("nodename"), name) {
			node.Listed, node.Gres = true, l.getOr("gres", inherited)
		}
	}
	node.Dynamic = !node.Listed
	node.GresConf = c.gresConf(name, node.Count("gpu"))
	return node
}

// MayShareGPUs reports whether the node may have a GRES by which jobs share a GPU.
func (n Node) MayShareGPUs() bool { return n.Gres == "" || n.Count("shard")+n.Count("mps") > 0 }

// JobsCanShareGPUs reports whether a GPU that one job uses may also go to a new job.
func (n Node) JobsCanShareGPUs() bool { return n.MayShareGPUs() || n.NoConsume() || n.Linear }

// Count returns how many of a kind of GRES the node has. Without Listed, it can only say
// whether the cluster has that kind: 0 if not.
func (n Node) Count(kind string) (count int) {
	for _, r := range parseGres(n.Gres) {
		if r.name == kind {
			count += r.count
		}
	}
	return count
}

// PrologKnowsGPUs reports whether SLURM_JOB_GPUS in a prolog names the job's GPUs on this
// node. Without PrologFlags=contain, it can name those on another node. With several types of
// GPU, it has only those of the last type.
func (n Node) PrologKnowsGPUs() bool {
	types := slices.DeleteFunc(parseGres(n.Gres), func(r resource) bool { return r.name != "gpu" })
	return n.Contained && n.Listed && len(types) <= 1 && !n.GresConf.NoDevices
}

// DetectsNVIDIA reports whether Slurm finds NVIDIA's cards by itself. A dynamic
// node can be told to on slurmd's command line.
func (n Node) DetectsNVIDIA() bool {
	detect := n.GresConf.AutoDetect
	return strings.Contains(detect, "nv") || strings.Contains(detect, "full") || n.GresConf.Missing && n.Dynamic
}

// NoConsume reports whether Slurm gives the node's GPUs to any number of jobs at once.
func (n Node) NoConsume() bool {
	return slices.ContainsFunc(parseGres(n.Gres), func(r resource) bool { return r.name == "gpu" && r.noConsume })
}

// MixesShardsAndWholeGPUs reports whether Slurm may give a whole GPU to one job while another has a shard of it.
func (n Node) MixesShardsAndWholeGPUs() bool {
	var year, month, patch int
	_, _ = fmt.Sscanf(cmp.Or(n.Version, slurmVersion), "%d.%d.%d", &year, &month, &patch)
	isFixed := slices.Compare([]int{year, month, patch}, []int{23, 11, 5}) >= 0
	return !isFixed && n.Count("shard") > 0 && !n.GresConf.HasTopology
}

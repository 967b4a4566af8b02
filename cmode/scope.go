package cmode

import (
	"strings"

	"gpu_cmode/internal/config"
	"gpu_cmode/internal/fence"
	"gpu_cmode/internal/slurmconf"
)

// Ask is a step's request. The zero value asks for nothing.
type Ask struct {
	config.Request
	Source Source
	// JobWide says that it is the extern step's, for all of the job's GPUs on this node.
	JobWide bool
	// Outer is the job's mode or, if that is not known, the mode of the script that has started the step.
	Outer config.Request
	// WantsOneDaemon gives all tasks one MPS daemon, as the script of their job has.
	WantsOneDaemon bool
	// Refusal says why the request is not valid here. That matters only to a step with a GPU.
	Refusal error
}

// Source says how a step has come by its request.
type Source int

// The sources.
const (
	FromOption    Source = iota // it was given to this command
	FromVariable                // so it may be inherited
	FromJob                     // the step has none of its own
	FromPartition               // its default
)

// Asks reports whether there is a request, valid or not.
func (a Ask) Asks() bool { return a.Mode != "" || a.Refusal != nil }

// scope says which GPUs a request is about, and how it binds.
type scope struct {
	none  bool         // there is nothing to set
	list  string       // the step's GPUs, or else its job's. If it is empty, all that the step can open.
	doubt *fence.Doubt // so those GPUs must not be changed
	// yields lets any other request for the same GPU win. The step is then never refused for a conflict.
	yields bool
	// optional lets the step run whatever happens: it has turned its job's GPUs down, as with --gres=none.
	optional bool
}

// scopeOf is the rule that a request is met or refused. tasks is what the step's tasks can open.
// It calls ofJob only for a step that needs its job's GPUs.
func scopeOf(ask Ask, grant Grant, node slurmconf.Node, tasks fence.Fence, ofJob func() (string, error)) scope {
	s := scope{list: grant.list, yields: ask.Source == FromJob || ask.Source == FromPartition}
	const askSite = "use another node, or have the site list the GPUs in gres.conf and Gres="
	switch sharedBy := grant.sharedBy(node); {
	case s.list == "" && len(tasks.Usable) == 0:
		s.none = true
	case sharedBy != "":
		s.doubt = &fence.Doubt{Cause: "other jobs may share it (" + sharedBy + " is set)", Cure: "ask for a whole GPU"}
	case node.NoConsume():
		s.list, s.doubt = "", &fence.Doubt{Cause: "other jobs may share it (its GRES is no_consume)", Cure: "use another node"}
	case node.Listed && node.Count("gpu") == 0:
		s.list, s.doubt = "", &fence.Doubt{Cause: "Slurm does not assign this node's GPUs to jobs", Cure: askSite}
	case s.list == "":
		return scopeWithoutList(ask, node, tasks, ofJob)
	case node.MixesShardsAndWholeGPUs():
		s.doubt = &fence.Doubt{
			Cause: "this Slurm may also have given it to a job with a shard",
			Cure:  "have the site give the node's GPUs a Type= or Cores= in gres.conf, or upgrade Slurm to 23.11.5",
		}
	}
	return s
}

// scopeWithoutList is for a step that Slurm gave no GPU, but that can open some. Without a fence, that
// is every srun in a job that has its GPUs through --exclusive, and so also the ranks of mpirun.
// The extern step never has a list.
func scopeWithoutList(ask Ask, node slurmconf.Node, tasks fence.Fence, ofJob func() (string, error)) scope {
	const addGres = "add --gres, as in --gres=gpu:1"
	var jobs string
	var err error
	if !tasks.Exists() || ask.JobWide { // a fence keeps any other step from its job's GPUs
		jobs, err = ofJob()
	}
	inherits := ask.Source == FromVariable && ask.Request == ask.Outer
	s := scope{list: jobs, yields: inherits || ask.Source == FromJob || ask.Source == FromPartition}
	switch {
	case err != nil:
		s.doubt = &fence.Doubt{Cause: "Slurm does not say which GPUs are the job's (" + err.Error() + ")", Cure: addGres}
	case jobs == "" && ask.Source == FromOption && !ask.JobWide:
		s.doubt = &fence.Doubt{Cause: "Slurm gave this step no GPU", Cure: addGres}
	case jobs == "":
		s.none = true
	case node.MayShareGPUs():
		s.doubt = &fence.Doubt{Cause: "Slurm gave this step no GPU, and other jobs may share those of its job", Cure: addGres}
	}
	s.optional = ask.Source != FromOption && !ask.JobWide && isPartOfNode(jobs, node, tasks)
	return s
}

// isPartOfNode reports whether a job's list has some of the node's GPUs, but not all. A step of
// that job has no list only if it has turned them down.
func isPartOfNode(list string, node slurmconf.Node, tasks fence.Fence) bool {
	onNode := len(tasks.Usable)
	if node.Listed {
		onNode = node.Count("gpu")
	}
	return list != "" && strings.Count(list, ",")+1 < onNode
}

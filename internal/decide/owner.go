package decide

import (
	"errors"
	"fmt"

	"gpu_cmode/internal/slurmcmd"
)

// This file asks whether a step's GPUs are its job's alone. That needs no driver.

// reasonInNode is for a node on which no GPU is ever one job's alone. Slurm's numbers mean nothing there.
func (s step) reasonInNode() *Reason {
	const setSelect = "set SelectType=select/cons_tres"
	switch misnamed := s.Node.Gres.Misnamed; {
	case s.slurm.NoConsume():
		return &Reason{"other jobs may share it (its GRES is no_consume)", otherNode, "take no_consume out of Gres="}
	case !s.slurm.Listed:
	case s.slurm.Count("gpu") == 0 && misnamed != "":
		advice := fmt.Sprintf("write Name=gpu Type=%.64s in gres.conf, and the same GRES in slurm.conf", misnamed)
		return forSite("the GRES of this node's GPUs is not named gpu", advice)
	case s.slurm.Count("gpu") == 0:
		return forSite("Slurm does not assign this node's GPUs to jobs", "list the GPUs in gres.conf and Gres=")
	case s.slurm.Linear:
		const cause = "under select/linear, Slurm does not say which GPUs a job has"
		return &Reason{cause, "ask for no mode, or have the site " + setSelect, setSelect}
	}
	return nil
}

// reasonInSharing is for GPUs that Slurm gives to several jobs at once.
func (s step) reasonInSharing() *Reason {
	mayHave := func(kind string) bool { return s.slurm.Gres == "" || s.slurm.Count(kind) > 0 }
	switch {
	case s.reasonInNode() != nil:
		return s.reasonInNode()
	case s.Shard && mayHave("shard"):
		return &Reason{Cause: "other jobs may share it (" + ShardVar + " is set)", Advice: "ask for a whole GPU"}
	case s.MPSShare && mayHave("mps"):
		return &Reason{Cause: "other jobs may share it (" + MPSShareVar + " is set)", Advice: "ask for a whole GPU"}
	}
	return nil
}

// reasonInOwner returns why the step's GPUs may not be its job's alone.
func (s step) reasonInOwner() *Reason {
	switch {
	case s.reasonInSharing() != nil:
		return s.reasonInSharing()
	case s.slurm.GresConf.NoDevices && s.Job != nil && (s.Job.Err != nil || s.numbers != nil):
		const advice = "see that gres.conf has File=, with each card's /dev/nvidiaN"
		return forSite("gres.conf gives the node's GPUs no device files", advice)
	case s.Job != nil && s.Job.Err != nil:
		return jobsGPUsAreUnknown(s.Job.Err)
	case s.numberList == "" && s.Ask.Source == FromOption && !s.Ask.JobWide:
		return &Reason{Cause: "Slurm gave this step no GPU", Advice: addGres + ", or ask for no mode"}
	case s.numberList == "":
		return nil
	case !s.hasOwnGPUs && s.slurm.MayShareGPUs():
		return &Reason{Cause: "Slurm gave this step no GPU, and other jobs may share those of its job", Advice: addGres}
	case s.slurm.MixesShardsAndWholeGPUs():
		const advice = "give the node's GPUs a Type= or Cores= in gres.conf, or upgrade Slurm to 23.11.5"
		return forSite("this Slurm may also have given it to a job with a shard", advice)
	}
	return nil
}

// jobsGPUsAreUnknown does not advise --gres, since the job may have no GPU at all.
func jobsGPUsAreUnknown(err error) *Reason {
	cause := "Slurm does not say which GPUs are the job's (" + err.Error() + ")"
	if errors.Is(err, slurmcmd.ErrNotInstalled) {
		return forSite(cause, "install Slurm's client commands on the node")
	}
	return &Reason{Cause: cause, Advice: "try again when the controller answers, or ask for no mode"}
}

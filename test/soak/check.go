package main

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"gpu_cmode/test/internal/cluster"
)

var lacksTheMode = regexp.MustCompile("has no compute modes|MIG is on")

// compareCheck is for an idle node. gpu-cmode check must fail if an ordinary job is refused there, and only then.
func (r *run) compareCheck(n *nodeState) {
	r.adminOfGPUs(n, "gpu-cmode reset")
	r.adminOfGPUs(n, "gpu-cmode check --node-only")
	if n.has(isGone) || r.site.notInForce { // check takes cgroup.conf at its word
		return
	}
	check := n.host.Root("gpu-cmode check")

	// Only MIG makes one GPU of a node differ from another. An allocation then takes each in turn, so that the next job gets another.
	turns, refusal := 1, ""
	if n.has(func(c *card) bool { return c.mig }) {
		turns = len(n.listed)
	}
	for range turns {
		for _, wanted := range r.site.allow {
			command := fmt.Sprintf("srun -w %s --gres=gpu:1 --gpu_cmode=%s true", n.name, wanted)
			r.note("alice$ %s", command)
			if result := r.Run(command); result.Code != 0 && !lacksTheMode.MatchString(result.Err) {
				refusal = result.Err
			}
			until("that job to end", forController, func() bool { return r.NoneQueued("-t CG") })
		}
		if turns > 1 {
			r.Run("salloc --no-shell --gres=gpu:1 -w " + n.name)
		}
	}
	r.Run("scancel --me")
	until("those jobs to end", forController, r.Empty)

	faults := faultsIn(check)
	if (refusal != "") != (check.Code != 0) || slices.ContainsFunc(faults, func(line string) bool { return !strings.Contains(line, "refuses a request") }) {
		faultf("%s: expected gpu-cmode check to agree with an ordinary job, whose refusal is %q; got %s", n.name, refusal, check)
	}
}

// faultsIn returns what gpu-cmode has printed, less its warnings.
func faultsIn(result cluster.Result) []string {
	isWarning := func(line string) bool { return strings.HasPrefix(line, "gpu_cmode: warning: ") }
	return slices.DeleteFunc(slices.Collect(strings.Lines(result.Err)), isWarning)
}

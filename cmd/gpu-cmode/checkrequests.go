package main

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"

	"gpu_cmode/cmode"
	"gpu_cmode/internal/config"
	"gpu_cmode/internal/decide"
	"gpu_cmode/internal/inventory"
	"gpu_cmode/internal/nvidia"
)

// This file asks package decide what an ordinary job would get: one that asks for one GPU and an allowed mode.

// idleNode is a node as such a job would find it. It takes Slurm's configuration at its word.
type idleNode struct {
	inventory.Inventory
	statuses []cmode.Status
}

func (c *checker) checkRequests(settings config.Settings, node idleNode) {
	for _, r := range node.refusals(settings) {
		text := fmt.Sprintf("%s refuses a request for %s: %s", c.name, r.request, r.Cause)
		switch {
		case r.SiteAdvice == "":
			warn("%s", text)
		case node.Counted() == 0 && node.Gres.Misnamed == "": // no job is promised a GPU here
			warn("%s: %s", text, r.SiteAdvice)
		default:
			c.siteFault("%s: %s", text, r.SiteAdvice)
		}
	}
}

type refusal struct {
	request config.Request
	decide.Reason
}

// refusals returns why such jobs would be refused, with one refusal for each piece of advice.
func (n idleNode) refusals(settings config.Settings) (all []refusal) {
	for _, request := range settings.Allowed() {
		for position := range max(len(n.SlurmsDevices()), 1) {
			err := n.refusalAt(position, request)
			if err == nil {
				continue
			}
			reason := &decide.Reason{Cause: err.Error(), SiteAdvice: "compare gres.conf with nvidia-smi"}
			errors.As(err, &reason)
			if !slices.ContainsFunc(all, func(r refusal) bool { return r.SiteAdvice == reason.SiteAdvice }) {
				all = append(all, refusal{request, *reason})
			}
		}
	}
	return all
}

// factsAt describes a batch script that has one of the node's GPUs.
func (n idleNode) factsAt(position int, request config.Request) decide.Facts {
	facts := decide.Facts{Ask: decide.Ask{Request: request}, Node: n.Inventory, WorkerInStep: true, Job: &decide.Job{}}
	own, slurms := inventory.NoCard, n.SlurmsDevices()
	if n.Counted() > 0 && !n.Slurm.Linear { // under select/linear, Slurm records no GPU for a job
		facts.Assigned, facts.Job.Assigned = strconv.Itoa(position), strconv.Itoa(position)
	}
	if facts.Assigned != "" && position < len(slurms) {
		own = slurms[position]
	}
	access := inventory.Access{OtherVendor: len(n.Files.Others) > 0}
	for _, device := range n.Files.Devices {
		if n.Slurm.Constrained && device != own && slices.Contains(slurms, device) {
			access.Denied = append(access.Denied, device)
		} else {
			access.Usable = append(access.Usable, device)
		}
	}
	if card, _ := n.GPUs.Find(own); card.MIG {
		facts.Visible = []string{"MIG-" + card.UUID}
	}
	facts.Tasks, facts.Node.Own, facts.Node.DriverErr = []inventory.Access{access}, access, nil
	isDenied := func(gpu nvidia.GPU) bool { return slices.Contains(access.Denied, gpu.Device) }
	facts.Node.GPUs = slices.DeleteFunc(slices.Clone(n.GPUs), isDenied)
	return facts
}

func (n idleNode) refusalAt(position int, request config.Request) error {
	idleMode := func(uuid string) (nvidia.Mode, error) {
		i := slices.IndexFunc(n.statuses, func(gpu cmode.Status) bool { return gpu.UUID == uuid })
		return n.statuses[i].Idle, nil
	}
	decision := decide.Decide(n.factsAt(position, request))
	task := decision.Tasks[0]
	err := task.Err
	for _, gpu := range task.GPUs {
		if task.Verdict == decide.LeaveUnchanged {
			err = cmp.Or(err, decision.Verify(gpu, idleMode))
		}
	}
	return err
}

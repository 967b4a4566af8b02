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
	"gpu_cmode/internal/fence"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/slurmconf"
)

// This file asks the launch's own rules what an ordinary job would get: one that asks for one GPU and an allowed mode.

// idleNode is a node as such a job would find it. It takes Slurm's configuration at its word.
type idleNode struct {
	slurm     slurmconf.Node
	files     fence.Files
	cards     fence.Cards
	hasNVIDIA bool
	gpus      []cmode.Status
}

func (c *checker) checkRequests(settings config.Settings, gpus []cmode.Status) {
	files, _ := fence.ListFiles("")
	node := idleNode{c.node, files, files.Cards("", c.node), fence.HasNVIDIA("", files), gpus}
	for _, r := range node.refusals(settings) {
		text := fmt.Sprintf("%s refuses a request for %s: %s", c.name, r.request, r.Cause)
		switch {
		case r.SiteCure == "":
			warn("%s", text)
		case c.node.Count("gpu") == 0 && node.cards.Misnamed == "": // no job is promised a GPU here
			warn("%s: %s", text, r.SiteCure)
		default:
			c.siteFault("%s: %s", text, r.SiteCure)
		}
	}
}

type refusal struct {
	request config.Request
	decide.Reason
}

// refusals returns the first for each cure.
func (n idleNode) refusals(settings config.Settings) (all []refusal) {
	for _, request := range settings.Allowed() {
		for position := range max(len(n.slurmsGPUs()), 1) {
			err := n.refusalAt(position, request)
			if err == nil {
				continue
			}
			reason := &decide.Reason{Cause: err.Error(), SiteCure: "compare gres.conf with nvidia-smi"}
			errors.As(err, &reason)
			if !slices.ContainsFunc(all, func(r refusal) bool { return r.SiteCure == reason.SiteCure }) {
				all = append(all, refusal{request, *reason})
			}
		}
	}
	return all
}

// slurmsGPUs returns the device at each position of Slurm's list. Slurm drops those that Gres= does not count.
func (n idleNode) slurmsGPUs() []int {
	devices := n.cards.OfSlurm
	if detectsNVIDIA(n.slurm) {
		devices = nil
		for _, gpu := range n.gpus {
			devices = append(devices, gpu.Device)
		}
	}
	if n.slurm.Listed {
		devices = devices[:min(len(devices), n.slurm.Count("gpu"))]
	}
	return devices
}

// factsAt describes a batch script that has one of the node's GPUs.
func (n idleNode) factsAt(position int, request config.Request) decide.Facts {
	facts := decide.Facts{
		Ask: decide.Ask{Request: request}, Slurm: n.slurm, Cards: n.cards, WorkerInStep: true, HasNVIDIA: n.hasNVIDIA,
		Worker: fence.Fence{OtherVendor: len(n.files.Others) > 0}, Job: &decide.Job{}, Driver: &decide.Driver{},
	}
	own, slurms := fence.NoCard, n.slurmsGPUs()
	if n.slurm.Count("gpu") > 0 && !n.slurm.Linear { // under select/linear, Slurm records no GPU for a job
		facts.List, facts.Job.List = strconv.Itoa(position), strconv.Itoa(position)
	}
	if facts.List != "" && position < len(slurms) {
		own = slurms[position]
	}
	for _, device := range n.files.Devices {
		if n.slurm.Constrained && device != own && slices.Contains(slurms, device) {
			facts.Worker.Denied = append(facts.Worker.Denied, device)
		} else {
			facts.Worker.Usable = append(facts.Worker.Usable, device)
		}
	}
	facts.Tasks = []fence.Fence{facts.Worker}
	for _, gpu := range slices.SortedFunc(slices.Values(n.gpus), func(a, b cmode.Status) int { return a.Index - b.Index }) {
		if gpu.Device == own && gpu.MIG {
			facts.Visible = []string{"MIG-" + gpu.UUID}
		}
		if !slices.Contains(facts.Worker.Denied, gpu.Device) {
			facts.Driver.GPUs = append(facts.Driver.GPUs, gpu.GPU)
		}
	}
	return facts
}

func (n idleNode) refusalAt(position int, request config.Request) error {
	idleMode := func(uuid string) (nvidia.Mode, error) {
		return n.gpus[slices.IndexFunc(n.gpus, func(gpu cmode.Status) bool { return gpu.UUID == uuid })].Idle, nil
	}
	decision := decide.Decide(n.factsAt(position, request))
	task := decision.Tasks[0]
	err := task.Err
	for _, gpu := range task.GPUs {
		if task.Verdict == decide.Check {
			err = cmp.Or(err, decision.Verify(gpu, idleMode))
		}
	}
	return err
}

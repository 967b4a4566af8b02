package main

import (
	"cmp"
	"encoding/json"
	"fmt"
	"os"
	"strings"
	"text/tabwriter"

	"gpu_cmode/cmode"
	"gpu_cmode/internal/nvidia"
)

// The fields of status --json, which gpu-cmode(8) promises.
type (
	gpuJSON struct {
		Device   string       `json:"device"`
		UUID     string       `json:"uuid"`
		MIG      bool         `json:"mig"`
		Mode     nvidia.Mode  `json:"mode"`
		Expected nvidia.Mode  `json:"expected"`
		Due      bool         `json:"due"`
		OK       bool         `json:"ok"`
		Holders  []holderJSON `json:"holders"`
		Error    string       `json:"error"`
		MPS      *mpsJSON     `json:"mps"`
	}
	mpsJSON struct {
		PID   int    `json:"pid"`
		Pipes string `json:"pipe_directory"`
		OK    bool   `json:"ok"`
	}
	holderJSON struct {
		Job  uint32      `json:"job"`
		Step string      `json:"step"`
		User string      `json:"user"`
		Mode nvidia.Mode `json:"mode"`
	}
)

func status(o options) []error {
	h, err := openHost(o)
	if err != nil {
		return []error{err}
	}
	h.findCards()
	gpus, err := h.Status(h.cards)
	faults := h.faultsOf(gpus, err)
	if err != nil && len(faults) > 0 {
		return faults
	}
	// For such a fault a job on any GPU may be refused.
	ofNode := h.CheckState()
	if !h.allowsNoMode && err == nil {
		ofNode = cmp.Or(ofNode, h.checkFiles())
	}
	if ofNode != nil {
		faults = append(faults, ofNode)
	}
	for i := range gpus {
		gpus[i].Fault = cmp.Or(gpus[i].Fault, ofNode)
	}
	show := printTable
	if o.json {
		show = printJSON
	}
	if err := show(gpus); err != nil {
		faults = append(faults, err)
	}
	return faults
}

func wrongMode(gpu cmode.Status) bool {
	return gpu.Mode != "" && gpu.Expected != "" && gpu.Mode != gpu.Expected && !gpu.Pending
}

func printTable(gpus []cmode.Status) error {
	table := tabwriter.NewWriter(os.Stdout, 0, 0, 2, ' ', 0)
	rows := "GPU\tUUID\tMODE\tHELD BY\n"
	for _, gpu := range gpus {
		mode := cmp.Or(string(gpu.Mode), "?")
		switch {
		case gpu.MIG:
			mode = "none (MIG)"
		case gpu.Unmanaged:
			mode += " (not Slurm's)"
		case wrongMode(gpu):
			mode += " (! should be " + string(gpu.Expected) + ")"
		case gpu.Pending:
			mode += " (a reset to " + string(gpu.Expected) + " is pending)"
		}
		if gpu.Fault != nil {
			mode += " (! fault)"
		}
		mode += gpu.MPS.Summary()
		var holders []string
		for _, holder := range gpu.Holders {
			holders = append(holders, holder.String())
		}
		heldBy := cmp.Or(strings.Join(holders, ", "), "-")
		rows += fmt.Sprintf("%s\t%s\t%s\t%s\n", cmp.Or(gpu.Path, "?"), cmp.Or(gpu.UUID, "?"), mode, heldBy)
	}
	if _, err := table.Write([]byte(rows)); err != nil {
		return err
	}
	return table.Flush()
}

func printJSON(gpus []cmode.Status) error {
	list := []gpuJSON{}
	for _, gpu := range gpus {
		entry := gpuJSON{
			Device: gpu.Path, UUID: gpu.UUID, MIG: gpu.MIG, Mode: gpu.Mode, Expected: gpu.Expected, Due: gpu.Pending,
			OK: gpu.Fault == nil && !wrongMode(gpu) && gpu.MPS.Trouble() == "", Holders: []holderJSON{},
		}
		if gpu.Fault != nil {
			entry.Error = gpu.Fault.Error()
		}
		if gpu.MPS.Held != nil {
			entry.MPS = &mpsJSON{gpu.MPS.PID, gpu.MPS.TasksPipes(), gpu.MPS.Trouble() == ""}
		}
		for _, h := range gpu.Holders {
			entry.Holders = append(entry.Holders, holderJSON{h.Job, h.Name(), h.User, h.Mode})
		}
		list = append(list, entry)
	}
	encoder := json.NewEncoder(os.Stdout)
	encoder.SetIndent("", "  ")
	return encoder.Encode(map[string]any{"gpus": list})
}

package main

import (
	"fmt"
	"os"
	"strings"

	"gpu_cmode/internal/config"
	"gpu_cmode/internal/inventory"
)

// This file says what is left to do on a host after enable or disable.

type hostFacts struct {
	sendsConfig      bool // it is the controller of a configless cluster
	hasGPUs          bool
	runsSlurmd       bool
	slurmdLacksUs    bool
	resetsAtEachBoot bool
}

func (s *site) hostFacts() (f hostFacts) {
	f.sendsConfig = s.sendsConfig()
	f.hasGPUs = inventory.ListFiles("").HasNVIDIA
	f.runsSlurmd, f.slurmdLacksUs = slurmdRuns(), s.slurmdLacksPlugin()
	_, err := os.Lstat("/etc/systemd/system/multi-user.target.wants/gpu-cmode-reset.service")
	f.resetsAtEachBoot = err == nil
	return f
}

func stepsAfterEnable(host hostFacts, settings config.Settings) (steps []string) {
	if host.sendsConfig {
		steps = append(steps, "scontrol reconfigure")
	}
	if host.hasGPUs && host.slurmdLacksUs && !settings.KeptOut() {
		steps = append(steps, "systemctl restart slurmd")
	}
	if host.hasGPUs && settings.Default != config.Previous {
		steps = append(steps, "gpu-cmode reset")
		if !host.resetsAtEachBoot {
			steps = append(steps, "systemctl enable gpu-cmode-reset")
		}
	}
	steps = append(steps, "gpu-cmode check")
	if !host.hasGPUs {
		steps = append(steps, "# On each GPU node, gpu-cmode enable says what is left there.")
	}
	return steps
}

func stepsAfterDisable(host hostFacts) (steps []string) {
	if host.sendsConfig {
		steps = append(steps, "scontrol reconfigure")
	}
	if host.resetsAtEachBoot {
		steps = append(steps, "systemctl disable gpu-cmode-reset")
	}
	if host.runsSlurmd && !host.slurmdLacksUs {
		steps = append(steps, "systemctl restart slurmd")
	}
	if host.hasGPUs {
		steps = append(steps, "# Idle GPUs keep the mode that they have now.")
	}
	return append(steps, "# Keep the package until the jobs that run now have ended.")
}

func printSteps(steps []string) {
	fmt.Printf("Left to do on this host:\n  %s\n", strings.Join(steps, "\n  "))
}

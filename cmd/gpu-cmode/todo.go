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

func todoAfterEnable(host hostFacts, settings config.Settings) (todo []string) {
	if host.sendsConfig {
		todo = append(todo, "scontrol reconfigure")
	}
	if host.hasGPUs && host.slurmdLacksUs && !settings.AllowsNoMode() {
		todo = append(todo, "systemctl restart slurmd")
	}
	if host.hasGPUs && settings.Default != config.Previous {
		todo = append(todo, "gpu-cmode reset")
		if !host.resetsAtEachBoot {
			todo = append(todo, "systemctl enable gpu-cmode-reset")
		}
	}
	todo = append(todo, "gpu-cmode check")
	if !host.hasGPUs {
		todo = append(todo, "# On each GPU node, gpu-cmode enable says what is left there.")
	}
	return todo
}

func todoAfterDisable(host hostFacts) (todo []string) {
	if host.sendsConfig {
		todo = append(todo, "scontrol reconfigure")
	}
	if host.resetsAtEachBoot {
		todo = append(todo, "systemctl disable gpu-cmode-reset")
	}
	if host.runsSlurmd && !host.slurmdLacksUs {
		todo = append(todo, "systemctl restart slurmd")
	}
	if host.hasGPUs {
		todo = append(todo, "# Idle GPUs keep the mode that they have now.")
	}
	return append(todo, "# Keep the package until the jobs that run now have ended.")
}

func printTodo(todo []string) {
	fmt.Printf("Left to do on this host:\n  %s\n", strings.Join(todo, "\n  "))
}

package main

import (
	"cmp"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"gpu_cmode/cmode"
	"gpu_cmode/internal/config"
	"gpu_cmode/internal/slurmconf"
	"gpu_cmode/internal/syslog"
	"gpu_cmode/nvml"
)

// site is the configuration that Slurm gives the plugin on this host.
type site struct {
	conf    *slurmconf.Conf // nil with --plugstack on a host whose slurm.conf is out of reach
	confErr error
	name    string // of the node, if this host is one
	node    slurmconf.Node
	path    string // of plugstack.conf
	isCopy  bool   // --plugstack has named that file, so it may be a draft that Slurm does not read
	stack   slurmconf.Stack
	ours    []slurmconf.Plugin
}

// readSite returns a site even with an error.
func readSite(plugstack string) (s *site, err error) {
	s = &site{path: plugstack, isCopy: plugstack != "", name: os.Getenv("SLURMD_NODENAME")}
	host, _ := os.Hostname()
	if s.conf, s.confErr = slurmconf.Load(os.Getenv("SLURM_CONF")); s.conf != nil {
		s.name, s.path = cmp.Or(s.name, s.conf.NodeOf(host)), cmp.Or(s.path, s.conf.Plugstack())
	}
	short, _, _ := strings.Cut(host, ".")
	if s.name = cmp.Or(s.name, short); s.conf != nil {
		s.node = s.conf.Node(s.name)
	}
	if s.path == "" {
		return s, fmt.Errorf("%w, or use --plugstack", s.confErr)
	}
	s.stack, err = slurmconf.ReadPlugstack(s.path)
	for _, plugin := range s.stack.Plugins {
		if name := filepath.Base(plugin.Path); strings.Contains(name, "gpu_cmode") && strings.Contains(name, ".so") {
			s.ours = append(s.ours, plugin)
		}
	}
	return s, err
}

// findSite is readSite for a site that must list the plugin.
func findSite(plugstack string) (*site, error) {
	s, err := readSite(plugstack)
	if err == nil && plugstack != "" {
		_, err = os.Stat(plugstack)
	}
	if err == nil && len(s.ours) == 0 {
		hints := append([]string{"run gpu-cmode enable"}, s.stack.Ignored...)
		err = fmt.Errorf("%s does not list the plugin: %s", s.path, strings.Join(hints[:min(len(hints), 3)], "; "))
	}
	return s, err
}

func (s *site) settings() (config.Settings, error) {
	settings, err := config.Parse(s.ours[0].Args)
	if err != nil {
		err = fmt.Errorf("%w (%s)", err, s.ours[0].Where())
	}
	return settings.OnNode(s.name), err
}

// askAboutDynamicNode has the controller describe a node that slurm.conf lacks.
func (s *site) askAboutDynamicNode() {
	if s.conf == nil || s.node.Listed {
		return
	}
	if gres, ok := askGres(s.name); ok {
		s.node.Gres, s.node.Listed = gres, true
	}
}

// host is this host's GPUs.
type host struct {
	*site
	*cmode.Node
	driver  *nvml.Driver
	keptOut bool
}

func (s *site) open(settings config.Settings) host {
	driver := &nvml.Driver{Folders: settings.NvidiaPath}
	return host{s, cmode.NewNode("", settings, s.node, driver, logChange), driver, settings.KeptOut()}
}

func logChange(line string) {
	fmt.Println(line)
	_ = syslog.Send("", line) // a host need not have a syslog
}

// openHost is the start of status and reset.
func openHost(o options) (host, error) {
	if err := checkOutsideJob(o.command); err != nil {
		return host{}, err
	}
	if os.Geteuid() != 0 {
		return host{}, fmt.Errorf("%s must be run as root", o.command)
	}
	site, err := findSite(o.plugstack)
	if err != nil {
		return host{}, err
	}
	if running, _ := findSlurmd(); running && o.command == "reset" {
		site.askAboutDynamicNode()
	}
	settings, err := site.settings()
	return site.open(settings), err
}

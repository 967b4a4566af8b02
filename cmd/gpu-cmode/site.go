package main

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"gpu_cmode/cmode"
	"gpu_cmode/internal/config"
	"gpu_cmode/internal/inventory"
	"gpu_cmode/internal/slurmconf"
	"gpu_cmode/internal/syslog"
	"gpu_cmode/nvml"
)

// site is the configuration that Slurm gives the plugin on this host.
type site struct {
	conf    *slurmconf.Conf // nil with --plugstack on a host that has no slurm.conf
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
	if s.conf, s.confErr = loadConf(); s.conf != nil {
		s.path = cmp.Or(s.path, s.conf.Plugstack())
	}
	if s.name == "" {
		s.name = findNodeName(s.conf)
	}
	if s.conf != nil {
		s.node = s.conf.Node(s.name)
	}
	if s.path == "" {
		return s, fmt.Errorf("%w, or use --plugstack", s.confErr)
	}
	s.stack, err = slurmconf.ReadPlugstack(s.path)
	for _, plugin := range s.stack.Plugins {
		if s.isOurs(plugin) {
			s.ours = append(s.ours, plugin)
		}
	}
	return s, err
}

// loadConf reads the slurm.conf that this host's slurmd reads. A health check and
// a boot unit do not have slurmd's environment.
func loadConf() (*slurmconf.Conf, error) {
	if path := cmp.Or(os.Getenv("SLURM_CONF"), slurmdsConf()); path != "" {
		_ = os.Setenv("SLURM_CONF", path) // for Slurm's own programs; the name is valid
	}
	return slurmconf.Load(os.Getenv("SLURM_CONF"))
}

// findNodeName does what slurmd does without -N. Only scontrol also knows the host's aliases.
func findNodeName(conf *slurmconf.Conf) string {
	host, _ := os.Hostname()
	short, _, _ := strings.Cut(host, ".")
	if conf == nil {
		return short
	}
	output, _ := ask("scontrol", "show", "aliases")
	nodes := conf.Names("nodename")
	for _, word := range strings.Fields(output) {
		if slices.Contains(nodes, word) {
			return word
		}
	}
	return cmp.Or(conf.NodeOf(host), short)
}

var errNotListed = errors.New("does not list the plugin")

// findSite is readSite for a site that must list the plugin.
func findSite(plugstack string) (*site, error) {
	s, err := readSite(plugstack)
	if err == nil && plugstack != "" {
		_, err = os.Stat(plugstack)
	}
	if err == nil && len(s.ours) == 0 {
		hints := append([]string{"run gpu-cmode enable"}, s.stack.Ignored...)
		err = fmt.Errorf("%s %w: %s", s.path, errNotListed, strings.Join(hints[:min(len(hints), 3)], "; "))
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

// checkNameIsKnown keeps reset from ignoring a node_allow= or node_default= that may be meant for this host.
func (s *site) checkNameIsKnown(settings config.Settings) error {
	isUnknown := s.conf != nil && !s.node.Listed && !s.conf.MayHaveDynamicNodes()
	if !isUnknown || !settings.NamesNodes() || !inventory.ListFiles("").HasNVIDIA {
		return nil
	}
	return fmt.Errorf("slurm.conf has no node %s, and the plugin's arguments differ by node: "+
		"set SLURMD_NODENAME to this node's name", s.name)
}

// host is this host's GPUs.
type host struct {
	*site
	*cmode.Node
	driver       *nvml.Driver
	allowsNoMode bool
	cards        inventory.Inventory // empty until findCards
}

func (s *site) open(settings config.Settings) host {
	driver := &nvml.Driver{Directories: settings.NvidiaPath}
	node := cmode.NewNode("", settings, s.node, driver, logChange)
	return host{site: s, Node: node, driver: driver, allowsNoMode: settings.AllowsNoMode()}
}

// findCards starts the driver.
func (h *host) findCards() { h.cards = h.Inventory() }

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
	if errors.Is(err, errNotListed) && o.command == "status" { // after disable, running jobs still hold their GPUs
		warn("%s %v, so new jobs get no mode", site.path, errNotListed)
		settings, _ := config.Parse(nil)
		return site.open(settings), nil
	} else if err != nil {
		return host{}, err
	}
	if o.command == "reset" && slurmdRuns() {
		site.askAboutDynamicNode()
	}
	settings, err := site.settings()
	if err == nil && o.command == "reset" {
		err = site.checkNameIsKnown(settings)
	}
	return site.open(settings), err
}

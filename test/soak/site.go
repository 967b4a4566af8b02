package main

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"gpu_cmode/test/internal/cluster"
)

// site is what an administrator has set up.
type site struct {
	deviceCgroup bool
	notInForce   bool // cgroup.conf has got ConstrainDevices=yes since slurmd started
	autoDetect   bool // gres.conf has AutoDetect=nvidia beside File=
	switches     bool // it is changing to a stricter default, with gpu-cmode reset under running jobs
	prologFlags  string
	proctrack    string
	shards       bool
	typed        bool // gres.conf gives each GPU a Type=
	nodes        [2]*node

	firstMode        mode // of every GPU
	siteDefault      mode // empty for default=previous
	partitionDefault mode // of the partition Viz
	allow            []mode
	setsAllow        bool

	busOrder    bool // the users export CUDA_DEVICE_ORDER=PCI_BUS_ID
	listsDenied bool // NVML answers NO_PERMISSION for a denied GPU, and does not leave it out
}

type node struct {
	name   string
	cards  []*card // in NVML's order
	listed []*card // in the order of gres.conf
	slow   string  // a fault of the driver, so that signals land in the middle of a call
}

type card struct {
	device    int
	kind      string // its Type=
	fast, mig bool
	leftOut   bool // of gres.conf
	gone      bool // from the driver's list. Its file stays, and it comes last in cards.
}

func drawSite(d dice) *site {
	s := &site{
		deviceCgroup: d.percent(45),
		prologFlags:  pick(d, "", "", "", "", "Alloc", "contain", "contain", "contain"),
		proctrack:    "cgroup",
		shards:       d.percent(12),
		siteDefault:  pick(d, "", "", "", exclusive, exclusive, exclusive, exclusive, exclusive, shared, prohibited),
		firstMode:    pick(d, shared, shared, exclusive, exclusive, exclusive, prohibited),
		allow:        []mode{shared, exclusive, prohibited},
		busOrder:     d.percent(20),
		listsDenied:  d.percent(50),
	}
	if s.prologFlags != "contain" && d.percent(30) { // Slurm wants proctrack/cgroup for contain
		s.proctrack = "linuxproc"
	}
	if s.siteDefault != "" && d.percent(60) { // else the site has not yet run gpu-cmode reset
		s.firstMode = s.siteDefault
	}
	s.notInForce = !s.deviceCgroup && d.percent(15) && cluster.DelaysCgroupConf()
	s.autoDetect = d.percent(25) && cluster.Slurm() >= 2411
	if s.switches = d.percent(25); s.switches {
		s.firstMode, s.siteDefault, s.shards = shared, pick(d, exclusive, exclusive, prohibited), false
	}
	if s.setsAllow = d.percent(45); s.setsAllow {
		all := []mode{shared, exclusive, prohibited, mps}
		s.allow = pick(d, all, all, all, []mode{shared, mps}, []mode{shared, exclusive}, []mode{exclusive})
	}
	if mode := pick(d, s.allow...); mode != mps && d.percent(35) {
		s.partitionDefault = mode
	}
	s.drawNodes(d)
	return s
}

func (s *site) drawNodes(d dice) {
	twoTypes, twoModels, scrambled := d.percent(35), d.percent(15), d.percent(30)
	leftOut, mig := d.percent(12), d.percent(10)
	losesCard := !mig && d.percent(15)
	s.typed = twoTypes || d.percent(40)
	count := pick(d, 2, 3, 4, 4, 4, 4)
	for i := range s.nodes {
		if i > 0 && d.percent(35) {
			count = pick(d, 1, 2, 3, 4, 6)
		}
		n := &node{name: fmt.Sprint("n", i+1), slow: pick(d, "", "", "nvmlInit_v2 -1 sleep 100", "nvmlDeviceSetComputeMode -1 sleep 40")}
		s.nodes[i] = n
		cards := count
		if leftOut {
			cards++
		}
		devices := cluster.Numbered(cards)
		if scrambled {
			devices = d.Perm(8)[:cards]
		}
		for _, device := range devices {
			n.cards = append(n.cards, &card{device: device})
		}
		if leftOut {
			display := pick(d, n.cards...)
			display.leftOut, display.fast = true, d.percent(50)
		}
		n.listed = slices.DeleteFunc(slices.Clone(n.cards), func(c *card) bool { return c.leftOut })
		if scrambled {
			d.Shuffle(count, func(a, b int) { n.listed[a], n.listed[b] = n.listed[b], n.listed[a] })
		}
		if s.autoDetect { // Slurm then sorts them
			slices.SortFunc(n.listed, func(a, b *card) int { return a.device - b.device })
		}
		ofFirstType := d.IntN(count + 1)
		if d.percent(80) {
			ofFirstType = (count + 1) / 2
		}
		for position, c := range n.listed {
			second := position >= ofFirstType
			c.fast = twoModels && second
			switch {
			case twoTypes && second:
				c.kind = "b"
			case s.typed:
				c.kind = "a"
			}
		}
		if mig && d.percent(70) {
			pick(d, n.listed...).mig = true
		}
		if losesCard && count > 1 && d.percent(70) {
			lost := pick(d, n.listed...)
			lost.gone = true
			n.cards = append(slices.DeleteFunc(n.cards, isGone), lost)
		}
	}
}

func isGone(c *card) bool { return c.gone }

// count returns how many GPUs of a type Slurm has on the node, or of any.
func (n *node) count(kind string) (count int) {
	for _, c := range n.listed {
		if kind == "" || c.kind == kind {
			count++
		}
	}
	return count
}

func (n *node) has(property func(*card) bool) bool { return slices.ContainsFunc(n.cards, property) }

func (s *site) cardsOf(n *node) (cards cluster.Cards) {
	for _, c := range n.cards {
		cards.Devices = append(cards.Devices, c.device)
		if c.mig {
			cards.MIG = append(cards.MIG, c.device)
		}
	}
	var gres []string
	for _, kind := range []string{"a", "b"} {
		if n.count(kind) > 0 {
			gres = append(gres, fmt.Sprintf("gpu:%s:%d", kind, n.count(kind)))
		}
	}
	cards.Gres = cmp.Or(strings.Join(gres, ","), fmt.Sprint("gpu:", n.count("")))
	if s.shards {
		cards.Gres += fmt.Sprint(",shard:", 4*n.count(""))
	}
	return cards
}

func (s *site) gresConf() (text string) {
	if s.autoDetect {
		text = "AutoDetect=nvidia\n"
	}
	for _, n := range s.nodes {
		for _, c := range n.listed {
			text += fmt.Sprintf("NodeName=%s Name=gpu File=/dev/nvidia%d", n.name, c.device)
			if c.kind != "" {
				text += " Type=" + c.kind
			}
			text += "\n"
		}
		if s.shards {
			text += fmt.Sprintf("NodeName=%s Name=shard Count=%d\n", n.name, 4*n.count(""))
		}
	}
	return text
}

func (s *site) plugstack() string {
	line := "required gpu_cmode.so"
	if s.siteDefault != "" {
		line += " default=" + string(s.siteDefault)
	}
	if s.partitionDefault != "" {
		line += " partition_default=" + string(s.partitionDefault) + ":Viz"
	}
	if s.setsAllow {
		line += " allow=" + strings.ReplaceAll(strings.Trim(fmt.Sprint(s.allow), "[]"), " ", ",")
	}
	return fmt.Sprintf("required /kit/lookout.so %d\n%s\nrequired /kit/witness.so\n", 5*cluster.Slowness(), line)
}

func (s *site) options(released bool) cluster.Options {
	n1, n2 := s.cardsOf(s.nodes[0]), s.cardsOf(s.nodes[1])
	o := cluster.Options{
		Devices: n1.Devices, MIG: n1.MIG, Gres: n1.Gres, N2: &n2, GresConf: s.gresConf(), NoDeviceCgroup: !s.deviceCgroup, CPUs: 32,
		Conf:     []string{"PrologFlags=" + s.prologFlags, "ProctrackType=proctrack/" + s.proctrack},
		NoPlugin: true, Files: map[string]string{"plugstack.conf": s.plugstack()},
		Commands: map[string]string{"puppet": puppet},
	}
	if s.shards {
		o.Conf = append(o.Conf, "GresTypes=gpu,shard")
	}
	if released {
		o.Prepare = "cp /kit/released.so /usr/lib/*/slurm-wlm/gpu_cmode.so && cp /kit/released-gpu-cmode /usr/sbin/gpu-cmode"
		o.PrepareLogin = o.Prepare
	}
	return o
}

// String returns the site's files, and what the driver has.
func (s *site) String() string {
	text := fmt.Sprintf("slurm.conf:\nPrologFlags=%s\nProctrackType=proctrack/%s\n", s.prologFlags, s.proctrack)
	for _, n := range s.nodes {
		text += fmt.Sprintf("NodeName=%s Gres=%s\n", n.name, s.cardsOf(n).Gres)
	}
	text += fmt.Sprintf("\ncgroup.conf:\nConstrainDevices=%v\n", s.deviceCgroup)
	if s.notInForce {
		text += "ConstrainDevices=yes, added after slurmd's start\n"
	}
	text += fmt.Sprintf("\ngres.conf:\n%s\nplugstack.conf:\n%s\n", s.gresConf(), s.plugstack())
	text += fmt.Sprintf("The cards, in NVML's order; all begin %s:\n", s.firstMode)
	for _, n := range s.nodes {
		text += n.name + ":"
		for _, c := range n.cards {
			text += fmt.Sprint(" nvidia", c.device, when(c.fast, "(faster)"), when(c.mig, "(MIG)"), when(c.gone, "(gone)"))
		}
		text += "\n"
	}
	return text
}

func when(condition bool, text string) string {
	if condition {
		return text
	}
	return ""
}

package cluster

import (
	"cmp"
	"fmt"
	"os"
	"strconv"
	"strings"
)

// Options say how a cluster differs from the usual one: two nodes with four GPUs each, ConstrainDevices=yes,
// under proctrack/cgroup and PrologFlags=contain.
type Options struct {
	Devices        []int    // each node's device numbers, in NVML's order
	MIG            []int    // those of them that have MIG on
	Gres           string   // each node's Gres= in slurm.conf
	N2             *Cards   // if it has others than those three fields say
	GresConf       string   // the whole of gres.conf
	Conf           []string // lines that replace or add to those of slurm.conf; "Key=" drops one
	NoDeviceCgroup bool     // ConstrainDevices=no
	Configless     bool     // the nodes fetch their configuration
	Plugin         string   // its arguments in plugstack.conf
	NoPlugin       bool
	Lookout        bool              // plugstack.conf starts with test/standin/lookout.c
	Namespaces     string            // the clone_ns_flags of namespace/linux, as in "CLONE_NEWNS, CLONE_NEWPID"
	CPUs           int               // each node's, if not 320
	CgroupConf     string            // more lines
	Prepare        string            // a script that root runs on each node before slurmd starts
	PrepareLogin   string            // the same on the submit host, before slurmctld
	Memory         bool              // ConstrainRAMSpace=yes
	Dynamic        bool              // n2 is not in slurm.conf
	Commands       map[string]string // scripts on every host's PATH, from the start
	Files          map[string]string // more files in /etc/slurm
	Show           []string          // directories of this machine that the hosts can read
}

// Cards is one node's GPUs.
type Cards struct {
	Devices, MIG []int
	Gres         string
}

func (o Options) cardsOf(node string) Cards {
	if node == "n2" && o.N2 != nil {
		return *o.N2
	}
	return Cards{o.Devices, o.MIG, o.Gres}
}

// Numbered returns the device numbers 0 to count-1.
func Numbered(count int) (devices []int) {
	for device := range count {
		devices = append(devices, device)
	}
	return devices
}

func (o Options) withDefaults() Options {
	if o.Devices == nil {
		o.Devices = Numbered(4)
	}
	o.Gres = cmp.Or(o.Gres, fmt.Sprint("gpu:", len(o.Devices)))
	o.GresConf = cmp.Or(o.GresConf, fmt.Sprintf("Name=gpu File=/dev/nvidia[0-%d]", len(o.Devices)-1))
	return o
}

// Slurm returns the release under test as a number, such as 2205.
func Slurm() int {
	release, _ := strconv.Atoi(strings.ReplaceAll(os.Getenv("TEST_SLURM"), ".", ""))
	return release
}

// CgroupV2 reports whether the machine keeps its controllers on cgroup v2.
func CgroupV2() bool { return !strings.Contains(strings.TrimSpace(os.Getenv("TEST_CGROUPS")), "\n") }

const slurmConf = `ClusterName=test
SlurmctldHost=login
SlurmUser=root
StateSaveLocation=/cluster/login/state
SlurmctldLogFile=/cluster/login/log
SlurmctldPidFile=/run/slurmctld.pid
SlurmdSpoolDir=/var/spool/slurmd
SlurmdLogFile=/cluster/%n/log
SlurmdPidFile=/run/slurmd.pid
SlurmdParameters=config_overrides
SlurmctldParameters=enable_configless
ScronParameters=enable
MailProg=/bin/true
MpiDefault=none
ProctrackType=proctrack/cgroup
PrologFlags=contain
TaskPlugin=task/cgroup
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SchedulerType=sched/builtin
SchedulerParameters=batch_sched_delay=0,sched_interval=1,sched_min_interval=0
ReturnToService=2
KillWait=2
GresTypes=gpu
MessageTimeout=30`

func (o Options) slurmConf() string {
	var lines []string
	for line := range strings.SplitSeq(slurmConf, "\n") {
		key, _, _ := strings.Cut(line, "=")
		if !strings.Contains("\n"+strings.Join(o.Conf, "\n"), "\n"+key+"=") {
			lines = append(lines, line)
		}
	}
	for _, line := range o.Conf {
		if !strings.HasSuffix(line, "=") {
			lines = append(lines, line)
		}
	}
	if o.Namespaces != "" {
		lines = append(lines, "NamespaceType=namespace/linux")
	}
	switch {
	case o.Dynamic:
		lines = append(lines, "MaxNodeCount=4", "TreeWidth=65533", "NodeName=n1 Port=7001 "+o.hardware("n1"))
	case o.N2 != nil:
		lines = append(lines, "NodeName=n1 Port=7001 "+o.hardware("n1"), "NodeName=n2 Port=7002 "+o.hardware("n2"))
	default:
		lines = append(lines, "NodeName=n[1-2] Port=[7001-7002] "+o.hardware("n1"))
	}
	return strings.Join(append(lines, "PartitionName=all Nodes=ALL Default=YES", "PartitionName=Viz Nodes=ALL\n"), "\n")
}

func (o Options) hardware(node string) string {
	return fmt.Sprint("CPUs=", cmp.Or(o.CPUs, 320), " RealMemory=64000 Gres=", o.cardsOf(node).Gres)
}

func (o Options) cgroupConf() string {
	conf := "CgroupPlugin=cgroup/v1\n"
	if CgroupV2() {
		conf = "CgroupPlugin=cgroup/v2\nIgnoreSystemd=yes\n"
	}
	if o.Memory {
		conf += "ConstrainRAMSpace=yes\nConstrainSwapSpace=yes\n"
	}
	if !o.NoDeviceCgroup {
		conf += "ConstrainDevices=yes\n"
	}
	return conf + o.CgroupConf
}

// PluginLine returns the plugin's line. Unless a test names a default, the site keeps its GPUs exclusive.
func (o Options) PluginLine() string {
	line := "required gpu_cmode.so " + o.Plugin
	if !strings.Contains(line, " default=") {
		line += " default=exclusive"
	}
	return strings.Join(strings.Fields(line), " ")
}

// Package cluster starts a private Slurm cluster: a submit host and two nodes, each in
// namespaces of its own over a Debian system from scripts/testing/lib.sh. Only the NVIDIA driver
// is a stand-in. A program that uses it must be started by scripts/testing/isolate.
package cluster

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"time"
)

// Cluster is a running cluster.
type Cluster struct {
	Options       Options
	Login, N1, N2 *Host
	dir           string // /cluster on each host
}

// Available returns an error unless scripts/testing/isolate started this process.
func Available() error {
	if os.Getenv("TEST_CGROUPS") == "" {
		return errors.New("the test cluster needs root and its own namespaces: use the Makefile's targets")
	}
	return nil
}

// Slowness is the factor by which time limits stretch under emulation.
func Slowness() int {
	factor, _ := strconv.Atoi(os.Getenv("TEST_SLOWNESS"))
	return max(factor, 1)
}

// Timeout is the limit on a wait for something that takes a moment.
func Timeout() time.Duration { return time.Duration(Slowness()) * 45 * time.Second }

// Poll reports whether done came true within Timeout.
func Poll(done func() bool) bool {
	for deadline := time.Now().Add(Timeout()); !done(); time.Sleep(time.Duration(Slowness()) * 40 * time.Millisecond) {
		if time.Now().After(deadline) {
			return false
		}
	}
	return true
}

// Start returns a cluster whose nodes are idle.
func Start(options Options) (*Cluster, error) {
	if err := Available(); err != nil {
		return nil, err
	}
	dir, err := os.MkdirTemp("", "cluster")
	if err != nil {
		return nil, err
	}
	c := &Cluster{Options: options.withDefaults(), dir: dir}
	if err := c.start(); err != nil {
		err = fmt.Errorf("%w\n%s", err, c.Logs())
		c.Close()
		return nil, err
	}
	return c, nil
}

func (c *Cluster) start() (err error) {
	c.writeFiles()
	if c.Login, err = c.boot("login"); err != nil {
		return err
	}
	if err := c.Login.must("set -e\n" + c.Options.PrepareLogin + "\nslurmctld -c"); err != nil {
		return err
	}
	if !Poll(func() bool { return strings.Contains(c.Login.Log(), "Running as primary") }) {
		return errors.New("slurmctld did not start")
	}
	for name, node := range map[string]**Host{"n1": &c.N1, "n2": &c.N2} {
		if *node, err = c.boot(name); err != nil {
			return err
		}
		if c.Options.Prepare != "" {
			if err := (*node).must(c.Options.Prepare); err != nil {
				return err
			}
		}
		if err := (*node).StartSlurmd(); err != nil {
			return err
		}
	}
	if regexp.MustCompile("(JobContainer|Namespace)Type=").MatchString(c.Options.slurmConf()) {
		if err := advanceNamespaceIDs(); err != nil {
			return err
		}
	}
	gaveUp := regexp.MustCompile("fatal: |initialization failed")
	if !Poll(func() bool { return c.Idle() || gaveUp.MatchString(c.Logs()) }) || !c.Idle() {
		return fmt.Errorf("the nodes did not come up: %s", c.NodeStates())
	}
	return nil
}

func (c *Cluster) writeFiles() {
	must(os.Chmod(c.dir, 0o755))
	for _, dir := range []string{"bin", "etc", "home", "login/driver", "n1/driver", "n2/driver"} {
		must(os.MkdirAll(c.dir+"/"+dir, 0o755))
	}
	must(os.Chmod(c.dir+"/home", 0o777))
	writeFile(c.dir+"/boot.sh", bootScript, 0o644)
	c.Command("hold", holdScript)
	for name, script := range c.Options.Commands {
		c.Command(name, script)
	}
	writeFile(c.dir+"/login/driver/gpus", "", 0o644)
	writeFile(c.dir+"/login/driver/workers", "", 0o666)
	for name, text := range c.Options.Files {
		c.Etc(name, text)
	}
	c.Etc("slurm.conf", c.Options.slurmConf())
	c.Etc("cgroup.conf", c.Options.cgroupConf())
	c.Etc("gres.conf", c.Options.GresConf+"\n")
	c.Etc("job_container.conf", "AutoBasePath=true\nBasePath=/var/spool/containers\n")
	if flags := c.Options.Namespaces; flags != "" {
		c.Etc("namespace.yaml", "defaults:\n  auto_base_path: true\n  base_path: /var/spool/containers\n  clone_ns_flags: ["+flags+"]\n")
	}
	if !c.Options.NoPlugin {
		c.Plugstack(c.Options.PluginLine())
	}
	for _, name := range []string{"n1", "n2"} {
		(&Host{Name: name, cluster: c}).ResetDriver()
	}
}

// StartSlurmd has the node's process 1 start the daemon, which so begins in the node's cgroup.
func (h *Host) StartSlurmd() error {
	command := "slurmd"
	if h.cluster.Options.Configless {
		command = "rm -f /etc/slurm && slurmd --conf-server login"
	}
	if h.cluster.Options.Dynamic && h.Name == "n2" {
		command += " -Z --conf '" + h.cluster.Options.hardware(h.Name) + "'"
	}
	_, err := fmt.Fprintln(h.alive, command, "-N", h.Name)
	return err
}

// RestartSlurmd waits until the new daemon has started.
func (h *Host) RestartSlurmd() error {
	starts := func() int { return strings.Count(h.Log(), "slurmd started on") }
	before := starts()
	if err := h.must("pid=$(cat /run/slurmd.pid); kill $pid; while [ -e /proc/$pid ]; do sleep 0.1; done"); err != nil {
		return err
	}
	if err := h.StartSlurmd(); err != nil {
		return err
	}
	if !Poll(func() bool { return starts() > before }) {
		return errors.New(h.Name + ": slurmd did not start again")
	}
	return nil
}

// Etc writes a file in /etc/slurm, which all hosts share.
func (c *Cluster) Etc(name, text string) { writeFile(c.dir+"/etc/"+name, text, 0o644) }

// WriteConstrainDevices adds ConstrainDevices=yes to cgroup.conf. If DelaysCgroupConf, it is not in force until slurmd restarts.
func (c *Cluster) WriteConstrainDevices() {
	c.Etc("cgroup.conf", c.Options.cgroupConf()+"\nConstrainDevices=yes\n")
}

// DelaysCgroupConf reports whether this Slurm is known to follow a change of cgroup.conf only after
// a restart of slurmd. On 26.05, the next step follows it.
func DelaysCgroupConf() bool { return Slurm() == 2205 }

// Command puts a script on every host's PATH.
func (c *Cluster) Command(name, script string) { writeFile(c.dir+"/bin/"+name, script, 0o755) }

// Plugstack replaces plugstack.conf. Each command and step reads it anew.
func (c *Cluster) Plugstack(lines string) {
	if c.Options.Lookout {
		lines = fmt.Sprintf("required /kit/lookout.so %d\n%s", 5*Slowness(), lines)
	}
	c.Etc("plugstack.conf", lines+"\n")
}

// Home returns the name by which this process reaches a file in the users' directory.
func (c *Cluster) Home(name string) string { return c.dir + "/home/" + name }

// Nodes returns both nodes.
func (c *Cluster) Nodes() []*Host { return []*Host{c.N1, c.N2} }

// Run runs a bash script on the submit host as an ordinary user.
func (c *Cluster) Run(script string) Result { return c.Login.Start("alice", script).Wait() }

// NodeStates returns, for example, "idle drain".
func (c *Cluster) NodeStates() string {
	return strings.Join(strings.Fields(c.Login.Root("sinfo -hNp all -o %t").Out), " ")
}

// Idle reports whether both nodes are in service, and have finished their jobs' epilogs.
func (c *Cluster) Idle() bool { return c.NodeStates() == "idle idle" }

// Empty reports whether no job is left, not even in its epilog.
func (c *Cluster) Empty() bool { return c.NoneQueued("") }

// NoneQueued reports whether squeue, with these options, answers and shows no job.
func (c *Cluster) NoneQueued(options string) bool {
	result := c.Login.Root("squeue -h " + options)
	return result.Code == 0 && result.Out == ""
}

func (c *Cluster) hosts() (running []*Host) {
	for _, h := range []*Host{c.N1, c.N2, c.Login} {
		if h != nil {
			running = append(running, h)
		}
	}
	return running
}

// Logs returns the end of each daemon's log.
func (c *Cluster) Logs() string {
	var text strings.Builder
	for _, h := range c.hosts() {
		log := h.Log()
		fmt.Fprintf(&text, "--- log of %s\n%s", h.Name, log[max(len(log)-2500, 0):])
	}
	return text.String()
}

// Close ends the cluster. scripts/testing/isolate removes its files and cgroups.
func (c *Cluster) Close() {
	for _, h := range c.hosts() {
		h.halt()
	}
}

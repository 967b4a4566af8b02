package cluster

import (
	"bufio"
	"bytes"
	"context"
	_ "embed" // for the scripts
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"time"
)

//go:embed boot.sh
var bootScript string

//go:embed hold.sh
var holdScript string

// Host is one machine of the cluster: the submit host or a node.
type Host struct {
	Name    string
	cluster *Cluster
	init    *exec.Cmd
	alive   io.WriteCloser // the host ends when this closes, or this process does
}

// boot starts a host. All but the first join its network namespace.
func (c *Cluster) boot(name string) (*Host, error) {
	args := []string{"bash", c.dir + "/boot.sh", name, os.Getenv("TEST_ROOT"), c.dir, os.Getenv("TEST_KIT")}
	for branch := range strings.Lines(os.Getenv("TEST_CGROUPS")) {
		own := filepath.Join(strings.TrimSpace(branch), filepath.Base(c.dir)+name)
		if err := os.Mkdir(own, 0o755); err != nil {
			return nil, err
		}
		args = append(args, own)
	}
	args = append(append(args, "--"), c.Options.Show...)
	flags := uintptr(syscall.CLONE_NEWNS | syscall.CLONE_NEWPID | syscall.CLONE_NEWUTS | syscall.CLONE_NEWIPC)
	if c.Login == nil {
		flags |= syscall.CLONE_NEWNET
	} else {
		args = append([]string{"nsenter", fmt.Sprintf("--net=/proc/%d/ns/net", c.Login.init.Process.Pid)}, args...)
	}
	h := &Host{Name: name, cluster: c, init: exec.Command(args[0], args[1:]...)}
	h.init.Env = []string{searchPath}
	h.init.SysProcAttr = &syscall.SysProcAttr{Cloneflags: flags, Setsid: true}
	var stderr bytes.Buffer
	h.init.Stderr = &stderr
	stdin, inErr := h.init.StdinPipe()
	stdout, outErr := h.init.StdoutPipe()
	if err := errors.Join(inErr, outErr); err != nil {
		return nil, err
	}
	if err := h.init.Start(); err != nil {
		return nil, err
	}
	h.alive = stdin
	limit := time.AfterFunc(Timeout(), func() { _ = h.init.Process.Kill() })
	defer limit.Stop()
	if line, _ := bufio.NewReader(stdout).ReadString('\n'); line != "ready\n" {
		h.halt()
		return nil, fmt.Errorf("cannot start host %s: %s", name, &stderr)
	}
	return h, nil
}

func (h *Host) halt() {
	_ = h.alive.Close()
	_ = h.init.Process.Kill()
	_ = h.init.Wait()
}

const searchPath = "PATH=/cluster/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// Path returns the name by which this process reaches a file of the host. It must lead
// through no absolute link.
func (h *Host) Path(path string) string {
	return fmt.Sprintf("/proc/%d/root%s", h.init.Process.Pid, path)
}

// Result is how a command ended.
type Result struct {
	Out, Err string // without the last newline
	Code     int    // -1 if it had to be killed
}

func (r Result) String() string {
	return fmt.Sprintf("exit status %d\nstdout: %.3000s\nstderr: %.3000s", r.Code, r.Out, r.Err)
}

// Process is a command that is running.
type Process struct {
	Wait func() Result
}

// Q is the query that the examples run; scripts have it as $Q.
const Q = "nvidia-smi --query-gpu=compute_mode --format=csv,noheader"

// Start runs a bash script on the host as alice, bob or root.
func (h *Host) Start(user, script string) *Process { return h.StartWithin(3*Timeout(), user, script) }

// StartWithin is Start with another time limit.
func (h *Host) StartWithin(limit time.Duration, user, script string) *Process {
	args := []string{"--target", strconv.Itoa(h.init.Process.Pid), "--all", "--root", "--wd=" + h.Path("/cluster/home")}
	if user != "root" {
		args = append(args, "setpriv", "--reuid", user, "--regid", user, "--clear-groups")
	}
	ctx, cancel := context.WithTimeout(context.Background(), limit)
	cmd := exec.CommandContext(ctx, "nsenter", append(args, "bash", "-c", script)...)
	cmd.Env = []string{
		searchPath, "HOME=/cluster/home", "USER=" + user, "Q=" + Q,
		"U=nvidia-smi --query-gpu=uuid,compute_mode --format=csv,noheader",
	}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	cmd.WaitDelay = time.Second
	var stdout, stderr bytes.Buffer
	cmd.Stdout, cmd.Stderr = &stdout, &stderr
	err := cmd.Start()
	return &Process{Wait: sync.OnceValue(func() Result {
		defer cancel()
		if err != nil {
			return Result{Err: err.Error(), Code: -1}
		}
		_ = cmd.Wait() // the exit code tells
		return Result{strings.TrimSuffix(stdout.String(), "\n"), strings.TrimSuffix(stderr.String(), "\n"), cmd.ProcessState.ExitCode()}
	})}
}

// Root runs a bash script on the host as root.
func (h *Host) Root(script string) Result { return h.Start("root", script).Wait() }

func (h *Host) must(script string) error {
	if result := h.Root(script); result.Code != 0 {
		return fmt.Errorf("%s: %s: %s", h.Name, script, result)
	}
	return nil
}

// processes returns the ids, as the host sees them, of the processes with all these texts
// in their command lines.
func (h *Host) processes(texts ...string) (pids []string) {
	files, _ := filepath.Glob(h.Path("/proc/[0-9]*/cmdline"))
	for _, file := range files {
		line, _ := os.ReadFile(file)
		if !slices.ContainsFunc(texts, func(text string) bool { return !strings.Contains(string(line), text) }) {
			pids = append(pids, filepath.Base(filepath.Dir(file)))
		}
	}
	return pids
}

// Workers returns the process ids of the plugin's workers, or of those with a word such as "step=0" or "child".
func (h *Host) Workers(word ...string) []string {
	return h.processes("gpu_cmode.so\x00", "\x00hook=", "\x00"+strings.Join(append(word, ""), "\x00"))
}

// Daemons returns the process ids of the MPS control daemons.
func (h *Host) Daemons() []string { return h.processes("/nvidia-cuda-mps-control\x00-f\x00") }

// Leftovers waits for the plugin's files and processes to go with the jobs, and lists those that stay.
func (h *Host) Leftovers() []string {
	Poll(func() bool { return len(h.Traces()) == 0 })
	return h.Traces()
}

// Traces lists the plugin's files and processes, and those of its MPS daemons.
func (h *Host) Traces() []string {
	var found []string
	for _, pattern := range []string{"/run/gpu_cmode/*", "/run/gpu_cmode/steps/*", "/dev/shm/gpu_cmode*"} {
		paths, _ := filepath.Glob(h.Path(pattern))
		for _, path := range paths {
			if name := filepath.Base(path); name != "steps" && !strings.HasPrefix(name, "failed") && !strings.HasSuffix(name, ".lock") {
				found = append(found, h.Name+": "+strings.TrimPrefix(path, h.Path("")))
			}
		}
	}
	for _, path := range h.Cgroups("gpu_cmode.") {
		found = append(found, h.Name+": "+path)
	}
	for _, pid := range h.Workers() {
		found = append(found, h.Name+": worker "+pid)
	}
	for _, pid := range append(h.Daemons(), h.processes("nvidia-cuda-mps-server\x00")...) {
		found = append(found, h.Name+": MPS process "+pid)
	}
	return found
}

// Cgroups returns the host's cgroups whose names start with prefix.
func (h *Host) Cgroups(prefix string) (paths []string) {
	_ = fs.WalkDir(os.DirFS(h.Path("/sys/fs/cgroup")), ".", func(path string, entry fs.DirEntry, _ error) error {
		if entry != nil && entry.IsDir() && strings.HasPrefix(entry.Name(), prefix) {
			paths = append(paths, path)
		}
		return nil // Slurm removes cgroups meanwhile
	})
	return paths
}

// Log returns what the host's Slurm daemon has logged.
func (h *Host) Log() string {
	text, _ := os.ReadFile(h.cluster.dir + "/" + h.Name + "/log")
	return string(text)
}

package cmode_test

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"gpu_cmode/cmode"
	"gpu_cmode/internal/claims"
	"gpu_cmode/internal/config"
	"gpu_cmode/internal/decide"
	"gpu_cmode/internal/inventory"
	"gpu_cmode/internal/mps"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/slurmconf"
	"gpu_cmode/nvml/mock"
)

// host is a node in a temporary directory. It plays slurmstepd's part and the kernel's device cgroup.
type host struct {
	t        require.TestingT
	root     string
	driver   *mock.Driver
	settings config.Settings
	slurm    slurmconf.Node
	guard    func(device int) error // see claims.Store.BeforeSave

	mu  sync.Mutex
	log []string
}

func newHost(t *testing.T, args string, devices ...int) *host {
	return hostIn(t, t.TempDir(), args, devices...)
}

func hostIn(t require.TestingT, root, args string, devices ...int) *host {
	if !strings.Contains(args, "default=") {
		args += " default=exclusive"
	}
	settings, err := config.Parse(strings.Fields(args))
	require.NoError(t, err)
	require.NoError(t, os.Mkdir(root+"/run", 0o755))
	require.NoError(t, os.Mkdir(root+"/dev", 0o755))
	for _, name := range []string{"nvidiactl", "nvidia-uvm", "nvidia01"} {
		require.NoError(t, os.WriteFile(root+"/dev/"+name, nil, 0o666))
	}
	for _, device := range devices {
		require.NoError(t, os.WriteFile(fmt.Sprint(root, "/dev/nvidia", device), nil, 0o666))
	}
	return &host{t: t, root: root, driver: mock.New(devices...), settings: settings, slurm: slurmconf.Node{Gres: "gpu"}}
}

func (h *host) path(name string) string { return h.root + "/run/gpu_cmode/" + name }

// node is a new worker process, which may use the given devices or, with none, all.
func (h *host) node(usable ...int) *cmode.Node {
	node := cmode.NewNode(h.root, h.settings, h.slurm, h.driver, func(line string) {
		h.mu.Lock()
		defer h.mu.Unlock()
		h.log = append(h.log, line)
	})
	node.SetAccess(func(path string) error {
		if len(usable) > 0 && !slices.Contains(usable, numberIn(path, "nvidia")) {
			return unix.EPERM
		}
		return nil
	})
	node.Store.BeforeSave = func(device int) error {
		if h.guard == nil {
			return nil
		}
		return h.guard(device)
	}
	return node
}

// statuses and reset are the commands of those names.
func (h *host) statuses() ([]cmode.Status, error) {
	node := h.node()
	return node.Status(node.Inventory())
}

func (h *host) reset(running ...uint32) error {
	node := h.node()
	return errors.Join(node.Reset(node.Inventory(), func() []uint32 { return running })...)
}

// numberIn returns the N of a path that ends in prefix+N, or -1.
func numberIn(path, prefix string) int {
	n, err := strconv.Atoi(strings.TrimPrefix(filepath.Base(path), prefix))
	if err != nil {
		return -1
	}
	return n
}

// modes returns the initial of each GPU's mode in NVML's order, as in "SEP".
func (h *host) modes() (initials string) {
	for _, gpu := range h.driver.GPUs {
		initials += strings.ToUpper(string(h.driver.Peek(gpu.Device))[:1])
	}
	return initials
}

// leftovers lists the files that should go when the jobs have.
func (h *host) leftovers() []string {
	files, _ := filepath.Glob(h.path("*"))
	steps, _ := filepath.Glob(h.path("steps/*"))
	return slices.DeleteFunc(append(files, steps...), func(path string) bool {
		return strings.HasSuffix(path, ".lock") || path == h.path("steps")
	})
}

// reload is a new driver, in whose GPUs, all shared, change has replaced or swapped some.
func (h *host) reload(change func(gpus []nvidia.GPU)) {
	old := h.driver
	h.driver = mock.New()
	h.driver.GPUs, h.driver.Fault = slices.Clone(old.GPUs), old.Fault
	change(h.driver.GPUs)
	for _, gpu := range h.driver.GPUs {
		h.driver.Poke(gpu.Device, nvidia.Shared)
	}
}

// failOn makes one method of the driver fail for /dev/nvidia0.
func (h *host) failOn(method string, fault func() error) {
	h.driver.Fault = func(m string, d int) error {
		if m == method && d == 0 {
			return fault()
		}
		return nil
	}
}

// step plays slurmstepd, and a step's tasks.
type step struct {
	claims.Step
	*host
	locks      []*os.File
	directory  string  // the last that a worker has made for it
	cgroups    [][]int // the devices that each task may use; without them, one task has the worker's
	refuseLock error   // slurmstepd's answer to PassLock
	serve      func(mps.Daemon) (mps.Daemon, error)
}

func (h *host) begin(job, id uint32) *step {
	require.NoError(h.t, os.MkdirAll(h.path(""), 0o700))
	return &step{Step: claims.Step{Job: job, ID: id, User: "alice"}, host: h}
}

// adopt makes a step live whose directory has its name already.
func (h *host) adopt(job, id uint32, directory string) *step {
	require.NoError(h.t, os.MkdirAll(h.path("steps/"+directory), 0o700))
	lock, err := os.Open(h.path("steps/" + directory))
	require.NoError(h.t, err)
	require.NoError(h.t, unix.Flock(int(lock.Fd()), unix.LOCK_EX))
	return &step{Step: claims.Step{Job: job, ID: id, User: "alice"}, host: h, locks: []*os.File{lock}, directory: directory}
}

// tasks implements cmode.Tasks.
type tasks struct {
	*step
	worker *cmode.Node
}

func (t tasks) Probe(paths []string) (answers []inventory.Answer) {
	if t.cgroups == nil {
		return []inventory.Answer{t.worker.Probe(paths)}
	}
	for _, usable := range t.cgroups {
		answers = append(answers, t.node(usable...).Probe(paths))
	}
	return answers
}

func (tasks) SetDeadline(time.Duration) {}

func (t tasks) PassLock(lock *os.File) error {
	if t.refuseLock != nil {
		return t.refuseLock
	}
	fd, err := unix.FcntlInt(lock.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	t.mu.Lock()
	defer t.mu.Unlock()
	t.locks, t.directory = append(t.locks, os.NewFile(uintptr(fd), "lock")), filepath.Base(lock.Name())[1:]
	return err
}

func (t tasks) StartDaemon(_ int, daemon mps.Daemon, _ time.Duration) (mps.Started, error) {
	daemon, err := t.serve(daemon)
	return mps.Started{Daemon: daemon}, err
}

// launch takes the path of a job's step, and returns each task's result.
func (s *step) launch(worker *cmode.Node, grant cmode.Grant, request config.Request) []cmode.Result {
	return s.launchWith(worker, grant, decide.Ask{Request: request})
}

func (s *step) launchWith(worker *cmode.Node, grant cmode.Grant, ask decide.Ask) []cmode.Result {
	results, _ := worker.StartTasks(s.Step, grant, ask, tasks{s, worker})
	return results
}

// ask is launch for one task.
func (s *step) ask(worker *cmode.Node, grant cmode.Grant, mode nvidia.Mode) (cmode.Result, error) {
	result := s.launch(worker, grant, config.Request{Mode: mode})[0]
	return result, result.Err
}

// grant is what Slurm gives the step, with this list and these variables set to 1.
func (s *step) grant(list string, markers ...string) cmode.Grant {
	env := map[string]string{"SLURM_JOB_GPUS": list, "SLURM_STEP_GPUS": list}
	for _, name := range markers {
		env[name] = "1"
	}
	return cmode.GrantOf(s.Step, env)
}

// ofJob is the grant of a step to which Slurm assigned no GPU, and whose job has these.
func ofJob(list string) cmode.Grant {
	return cmode.Grant{OfJob: func(time.Duration) (string, error) { return list, nil }}
}

// claim is a task that may open only the given devices.
func (s *step) claim(mode nvidia.Mode, devices ...int) error {
	list := strings.Join([]string{"0", "1", "2", "3"}[:len(devices)], ",")
	_, err := s.ask(s.node(devices...), s.grant(list), mode)
	return err
}

func (s *step) die() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, lock := range s.locks {
		require.NoError(s.t, lock.Close())
	}
	s.locks = nil
}

// end is a release by a worker that has only the records. As in slurmstepd, the lock outlasts it.
func (s *step) end() []error {
	defer s.die()
	return s.node().Release(s.Step)
}

func (h *host) epilog(job uint32) (failures []error, drain bool) { return h.node().EndJob(job) }

// runPlain runs a step with no request on these devices.
func (h *host) runPlain(job uint32, devices ...int) error {
	return h.begin(job, 0).claim("", devices...)
}

var allModes = []nvidia.Mode{nvidia.Shared, nvidia.Exclusive, nvidia.Prohibited}

func requireShortPlainLine(t *testing.T, err error) {
	require.Regexp(t, `^[ -~]{1,500}$`, err.Error())
}

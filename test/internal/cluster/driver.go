package cluster

import (
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"
)

// This file is the other side of test/standin/nvml.c.

const modeDigits = "S?PE" // shared, retired, prohibited, exclusive

func (h *Host) driverFile(name string) string {
	return h.cluster.dir + "/" + h.Name + "/driver/" + name
}

// UUID returns the UUID of a node's /dev/nvidiaN.
func UUID(node string, device int) string { return fmt.Sprintf("GPU-%s-%d", node, device) }

// devices returns the node's device numbers, in ascending order.
func (h *Host) devices() []int {
	return slices.Sorted(slices.Values(h.cluster.Options.cardsOf(h.Name).Devices))
}

func (c Cards) list(node string) string {
	var list strings.Builder
	for _, device := range c.Devices {
		mig := 0
		if slices.Contains(c.MIG, device) {
			mig = 1
		}
		fmt.Fprintln(&list, device, UUID(node, device), mig, 1)
	}
	return list.String()
}

// Modes returns the initial of each GPU's mode in the order of device numbers, as in "SEEP".
func (h *Host) Modes() string {
	var modes []byte
	for _, device := range h.devices() {
		digit, err := os.ReadFile(h.driverFile(fmt.Sprint("mode.", device)))
		must(err)
		modes = append(modes, modeDigits[digit[0]-'0'])
	}
	return string(modes)
}

// SetModes takes what Modes returns.
func (h *Host) SetModes(modes string) {
	for i, device := range h.devices() {
		writeFile(h.driverFile(fmt.Sprint("mode.", device)), fmt.Sprint(strings.IndexByte(modeDigits, modes[i])), 0o644)
	}
}

// Faults replaces the driver's faults, such as "nvmlInit_v2 -1 sleep 100".
func (h *Host) Faults(lines ...string) {
	writeFile(h.driverFile("faults"), strings.Join(lines, "\n")+"\n", 0o644)
}

// WakeTime makes each GPU take that long to wake when no process has it open.
func (h *Host) WakeTime(milliseconds int) {
	writeFile(h.driverFile("wake"), fmt.Sprintln(milliseconds), 0o644)
}

// MPSFault replaces the fault of test/standin/mps-control.c.
func (h *Host) MPSFault(fault string) { writeFile(h.driverFile("mps"), fault, 0o644) }

// OpenGPUs returns the device numbers of the GPUs that some process has open.
func (h *Host) OpenGPUs() (devices []int) {
	for _, device := range h.devices() {
		file, err := os.Open(h.driverFile(fmt.Sprint("open.", device)))
		must(err)
		if syscall.Flock(int(file.Fd()), syscall.LOCK_EX|syscall.LOCK_NB) != nil {
			devices = append(devices, device)
		}
		must(file.Close())
	}
	return devices
}

// ListDeniedGPUs makes a denied GPU keep its index and answer NO_PERMISSION.
func (h *Host) ListDeniedGPUs() { writeFile(h.driverFile("listed"), "", 0o644) }

// RemoveCard takes a card out of the driver's list, as a reload of the driver can. Its device file stays.
func (h *Host) RemoveCard(device int) {
	cards := h.cluster.Options.cardsOf(h.Name)
	cards.Devices = slices.DeleteFunc(slices.Clone(cards.Devices), func(other int) bool { return other == device })
	writeFile(h.driverFile("gpus"), cards.list(h.Name), 0o644)
}

// HangAtStart makes one GPU hang NVML's start in every process that may open it, until undo is called.
func (h *Host) HangAtStart(device int) (undo func()) {
	file := h.driverFile(fmt.Sprint("stuck.", device))
	writeFile(file, "", 0o644)
	return func() { must(os.RemoveAll(file)) }
}

// MakeFaster makes a GPU another model, which CUDA numbers first.
func (h *Host) MakeFaster(device int) {
	writeFile(h.driverFile(fmt.Sprint("fast.", device)), "", 0o644)
}

// Calls counts the plugin's calls of an NVML function, or of any if the name is empty.
func (h *Host) Calls(function string) int {
	log, err := os.ReadFile(h.driverFile("calls"))
	must(err)
	count := 0
	for line := range strings.Lines(string(log)) {
		if strings.HasPrefix(line, "gpu_cmode.so ") && strings.Contains(line, " "+function) {
			count++
		}
	}
	return count
}

// Change is a mode that the driver has set.
type Change struct {
	Device int
	Mode   byte   // as in Modes
	By     string // the start of the caller's command line
}

// Changes returns the driver's log of them.
func (h *Host) Changes() (changes []Change) {
	log, err := os.ReadFile(h.driverFile("changes"))
	must(err)
	for line := range strings.Lines(string(log)) {
		words := strings.SplitN(strings.TrimSpace(line), " ", 3)
		device, _ := strconv.Atoi(words[0])
		changes = append(changes, Change{device, modeDigits[words[1][0]-'0'], words[2]})
	}
	return changes
}

// ChangedDevices returns the device numbers in that log, in order and without repeats.
func (h *Host) ChangedDevices() (devices []int) {
	for _, change := range h.Changes() {
		devices = append(devices, change.Device)
	}
	slices.Sort(devices)
	return slices.Compact(devices)
}

// WorkerVerbs returns the verb of each worker so far, once /etc/ld.so.preload names /kit/spy.so.
func (h *Host) WorkerVerbs() []string {
	log, err := os.ReadFile(h.driverFile("workers"))
	must(err)
	return strings.Fields(string(log))
}

// Stragglers returns the processes that the lookout has found in a step at its exit hook.
func (h *Host) Stragglers() string {
	log, _ := os.ReadFile(h.driverFile("stragglers"))
	return string(log)
}

// ResetDriver makes the driver as it was at the start: healthy, and all GPUs exclusive.
func (h *Host) ResetDriver() {
	h.Faults()
	h.SetModes(strings.Repeat("E", len(h.devices())))
	writeFile(h.driverFile("gpus"), h.cluster.Options.cardsOf(h.Name).list(h.Name), 0o644)
	writeFile(h.driverFile("calls"), "", 0o666)
	writeFile(h.driverFile("changes"), "", 0o644)
	writeFile(h.driverFile("workers"), "", 0o666)
	for _, device := range h.devices() {
		writeFile(h.driverFile(fmt.Sprint("open.", device)), "", 0o644)
	}
	for _, name := range []string{"listed", "wake", "mps"} {
		must(os.RemoveAll(h.driverFile(name)))
	}
}

// must ends the program over a failure of the harness's own files.
func must(err error) {
	if err != nil {
		panic(err)
	}
}

// writeFile replaces a file in one step, since daemons may be reading it.
func writeFile(path, text string, mode os.FileMode) {
	must(os.WriteFile(path+".new", []byte(text), mode))
	must(os.Chmod(path+".new", mode))
	must(os.Rename(path+".new", path))
}

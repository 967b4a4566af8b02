package decide

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"gpu_cmode/internal/config"
	"gpu_cmode/internal/inventory"
	"gpu_cmode/internal/nvidia"
	"gpu_cmode/internal/slurmconf"
)

var (
	shared     = config.Request{Mode: nvidia.Shared}
	prohibited = config.Request{Mode: nvidia.Prohibited}
	daemon     = config.Request{Mode: nvidia.Exclusive, MPS: true}
)

func withGres(gres string) slurmconf.Node {
	return slurmconf.Node{Listed: true, Gres: gres, Version: "22.05.8"}
}

// factsOf describes a step with one task, which can open the same devices as the worker.
func factsOf(ask Ask, grant Grant, slurm slurmconf.Node, opens inventory.Access) Facts {
	return Facts{Ask: ask, Grant: grant, Node: inventoryOf(slurm, opens), Tasks: tasks(opens)}
}

// play gives Decide each fact that it asks for. It describes what was asked, and the decision for the first task.
func play(f Facts, job Job, gpus string) (text string) {
	if Decide(f).NeedsJob {
		f.Job, text = &job, "job, "
	}
	if Decide(f).NeedsDriver {
		isDenied := func(gpu nvidia.GPU) bool { return slices.Contains(f.Node.Own.Denied, gpu.Device) }
		f.Node, text = f.Node.WithDriver(slices.DeleteFunc(listed(gpus), isDenied), nil), text+"driver, "
	}
	d := Decide(f)
	text += map[Priority]string{Inherited: "inherited, ", Optional: "never refuses, "}[d.Priority]
	task := d.Tasks[0]
	return text + map[Verdict]string{
		Nothing: "nothing", Claim: fmt.Sprint("claim ", task.GPUs.Devices()),
		LeaveUnchanged: fmt.Sprint("unchanged ", task.GPUs.Devices(), ": ", d.Reason), Refuse: fmt.Sprint("refuse: ", task.Err),
	}[task.Verdict] + map[bool]string{true: " by UUID"}[task.ByUUID]
}

func TestWhatBecomesOfARequest(t *testing.T) {
	plain, shards := withGres("gpu:4"), withGres("gpu:4,shard:8")
	typed, newer := shards, shards
	typed.GresConf.HasTopology, newer.Version = true, "23.11.5"
	option, variable := Ask{Request: shared}, Ask{Request: shared, Source: FromVariable}
	inherited, differs := Ask{Request: shared, Source: FromVariable, Outer: shared}, Ask{Request: prohibited, Source: FromVariable, Outer: shared}
	jobs, partitions, jobWide := Ask{Request: shared, Source: FromJob}, Ask{Request: prohibited, Source: FromPartition}, Ask{Request: shared, JobWide: true}
	invalid := Ask{Refusal: errors.New("not allowed")}
	one, none, whole, silent := Grant{Assigned: "1"}, Grant{}, Job{Assigned: "0,1,2,3"}, Job{Err: errors.New("silence")}
	amd := withKFD(may())

	for name, c := range map[string]struct {
		ask   Ask
		grant Grant
		node  slurmconf.Node
		opens inventory.Access
		job   Job
		gpus  string
		want  string // a pattern for the start of play's answer
	}{
		"no request":                 {Ask{}, one, plain, may(1), whole, "", "nothing"},
		"no request, and no GPU":     {Ask{}, none, plain, all, whole, "", "nothing"},
		"it can open no GPU":         {option, none, plain, may(), whole, "", "nothing"},
		"a bad request, and no GPU":  {invalid, none, plain, may(), whole, "", "nothing"},
		"a bad request":              {invalid, one, plain, may(1), whole, "", "refuse: not allowed"},
		"Slurm lists its GPUs":       {inherited, one, plain, may(1), whole, "", `driver, claim \[1]`},
		"a second terminal":          {jobs, one, plain, may(1), whole, "", `driver, inherited, claim \[1]`},
		"a partition's default":      {partitions, one, plain, may(1), whole, "", `driver, inherited, claim \[1]`},
		"no_consume, a forged list":  {variable, one, withGres("gpu:no_consume:4"), all, whole, "", `driver, unchanged \[0 1 2 3]: .*no_consume`},
		"no_consume of another GRES": {option, one, withGres("gpu:4,gpumem:no_consume:24G"), all, whole, "", `driver, claim \[1]`},
		"no GRES, a forged list":     {variable, one, withGres(""), all, whole, "", `driver, unchanged \[0 1 2 3]: Slurm does not assign`},
		"no GRES, and no GPU":        {variable, none, withGres(""), all, whole, "", `driver, unchanged \[0 1 2 3]: Slurm does not assign`},

		"a shard":                         {option, Grant{Assigned: "1", Shard: true}, typed, all, whole, "", `driver, unchanged \[1]: .*` + ShardVar},
		"a shard, and a default":          {partitions, Grant{Assigned: "1", Shard: true}, typed, all, whole, "", "inherited, nothing"},
		"a shard, and mps":                {Ask{Request: daemon}, Grant{Assigned: "1", Shard: true}, typed, all, whole, "", "driver, refuse: .*the daemon is for whole GPUs"},
		"a shard, and no slurm.conf":      {option, Grant{Assigned: "1", Shard: true}, slurmconf.Node{}, may(1), whole, "", `driver, unchanged \[1]`},
		"inherited marks of sharing":      {option, Grant{Assigned: "1", Shard: true, MPSShare: true}, plain, may(1), whole, "", `driver, claim \[1]`},
		"the other kind's mark":           {option, Grant{Assigned: "1", MPSShare: true}, typed, may(1), whole, "", `driver, claim \[1]`},
		"gres/mps without a list":         {variable, Grant{MPSShare: true}, withGres("gpu:4,mps:400"), all, Job{Assigned: "1"}, "", `driver, unchanged \[0 1 2 3]: .*` + MPSShareVar},
		"a whole GPU beside shards":       {option, one, typed, may(1), whole, "", `driver, claim \[1]`},
		"the same, without Type=":         {option, one, shards, may(1), whole, "", `driver, unchanged \[1]: .*Type= or Cores=`},
		"the same, on a newer Slurm":      {option, one, newer, may(1), whole, "", `driver, claim \[1]`},
		"mps on a node that has gres/mps": {Ask{Request: daemon}, one, withGres("gpu:4,mps:400"), may(1), whole, "", "driver, refuse: .*gres/mps"},

		"--exclusive":                       {option, none, plain, all, whole, "", `job, driver, claim \[0 1 2 3]`},
		"the ranks of mpirun":               {inherited, none, plain, all, whole, "", "job, driver, inherited, claim"},
		"a variable of its own":             {differs, none, plain, all, whole, "", "job, driver, claim"},
		"--gres=none":                       {differs, none, plain, all, Job{Assigned: "1"}, "", `job, driver, never refuses, claim \[1]`},
		"--gres=none with the option":       {option, none, plain, all, Job{Assigned: "1"}, "", `job, driver, claim \[1]`},
		"a CPU job with the option":         {option, none, plain, all, Job{}, "", `job, driver, unchanged \[0 1 2 3]: .*add --gres`},
		"a CPU job that inherits":           {variable, none, plain, all, Job{}, "", "job, nothing"},
		"the controller is silent":          {variable, none, plain, all, silent, "", `job, driver, unchanged \[0 1 2 3]: .*\(silence\)`},
		"a device cgroup, and a stray file": {variable, none, plain, may(3), silent, "", "nothing"},
		"--exclusive beside shards":         {option, none, typed, all, whole, "", "job, driver, unchanged .*other jobs may share"},
		"a CPU job beside shards":           {variable, none, shards, all, Job{}, "", "job, nothing"},
		"the job-wide mode":                 {jobWide, none, plain, may(1), Job{Assigned: "1"}, "", `job, driver, claim \[1]`},
		"a job-wide default":                {Ask{Request: shared, Source: FromPartition, JobWide: true}, none, plain, all, Job{Assigned: "1"}, "", "job, driver, inherited, claim"},
		"that of a CPU job":                 {jobWide, none, plain, all, Job{}, "", "job, nothing"},

		"two models, and a default":   {partitions, one, plain, all, whole, "0 1 2 3x", "driver, inherited, nothing"},
		"MIG, and shared":             {option, one, plain, may(1), whole, "1m", `driver, claim \[1]`},
		"MIG, and another mode":       {Ask{Request: prohibited}, one, plain, may(1), whole, "1m", "driver, refuse: .*MIG instance has no compute modes"},
		"MIG, and mps":                {Ask{Request: daemon}, one, plain, may(1), whole, "1m", "driver, refuse: .*MIG is on"},
		"MIG, and a default":          {partitions, one, plain, may(1), whole, "1m", "driver, inherited, claim"},
		"another vendor, and shared":  {option, one, plain, amd, whole, "", `claim \[]`},
		"another vendor, and a mode":  {Ask{Request: prohibited}, one, plain, amd, whole, "", "refuse: .*not NVIDIA's"},
		"another vendor, and default": {partitions, one, plain, amd, whole, "", "inherited, nothing"},
		"a GPU, but no device":        {partitions, one, plain, may(), whole, "", "inherited, refuse: .*can use no /dev/nvidiaN"},
	} {
		facts := factsOf(c.ask, c.grant, c.node, c.opens)
		got := play(facts, c.job, cmp.Or(c.gpus, "0 1 2 3"))
		assert.Regexp(t, "^"+c.want, got, name)
		assert.NotContains(t, got, "by UUID", name)
	}
}

func TestNodeWhoseGPUsSlurmDoesNotRecordHasItsOwnAdvice(t *testing.T) {
	linear := factsOf(Ask{Request: shared, Source: FromVariable}, Grant{}, withGres("gpu:4"), all)
	linear.Node.Slurm.Linear = true
	assert.Regexp(t, `^driver, unchanged \[0 1 2 3]: .*select/cons_tres`, play(linear, Job{}, "0 1 2 3"))

	misnamed := factsOf(Ask{Request: shared}, Grant{}, withGres("rtx:4"), may(1))
	misnamed.Node.Slurm.Constrained = true
	misnamed.Node.Gres = inventory.Gres{NamesAll: true, Misnamed: "rtx"}
	assert.Regexp(t, `^driver, unchanged \[1]: .*Name=gpu Type=rtx`, play(misnamed, Job{}, "1"))
}

// besideUnmanaged describes a step on a node whose gres.conf names exactly these devices.
func besideUnmanaged(devices []int, constrained bool, assigned string, opens inventory.Access) Facts {
	facts := factsOf(Ask{Request: shared}, Grant{Assigned: assigned}, withGres(fmt.Sprint("gpu:", len(devices))), opens)
	facts.Node.Gres, facts.Node.Slurm.Constrained = inventory.Gres{Devices: devices, NamesAll: true}, constrained
	return facts
}

func TestUnmanagedCardIsLeftOutOnlyInADeviceCgroup(t *testing.T) {
	three, none := []int{0, 1, 3}, []int{inventory.NoCard}
	for name, c := range map[string]struct {
		devices     []int
		constrained bool
		assigned    string
		opens       inventory.Access
		want        string // a pattern for all of play's answer
	}{
		"one GPU":                      {three, true, "2", may(2, 3), `driver, claim \[3] by UUID`},
		"the whole node":               {three, true, "0,1,2", all, `driver, claim \[0 1 3] by UUID`},
		"no GPU":                       {three, true, "", may(2), "nothing"},
		"no unmanaged card":            {[]int{0, 1, 2, 3}, true, "2", may(2), `driver, claim \[2]`},
		"no device cgroup":             {three, false, "0,1,2", all, `driver, unchanged \[0 1 2 3]: .*ConstrainDevices=yes in cgroup.conf`},
		"the cgroup is not in force":   {three, true, "2", all, `driver, unchanged \[0 1 2 3]: ConstrainDevices=yes is set, .* may say why`},
		"the cgroup is still in force": {three, false, "2", may(2, 3), `driver, claim \[3] by UUID`},
		"slurmd gives it out":          {three, true, "2,3", may(2, 3), `driver, unchanged \[2 3]: .*restart slurmd`},
		"slurmd denies it":             {three, true, "0", may(0), "driver, unchanged .*the node has 4 GPUs, but Slurm knows 3.* count them"},
		"Slurm's are not cards":        {none, true, "0", all, `refuse: .*can use no /dev/nvidiaN.*\?`},
		"they are AMD's":               {none, true, "0", withKFD(all), `claim \[]`},
	} {
		facts := besideUnmanaged(c.devices, c.constrained, c.assigned, c.opens)
		assert.Regexp(t, "^"+c.want+"$", play(facts, Job{}, "0 1 2 3"), name)
		assert.Equal(t, c.opens, facts.Tasks[0], "Decide changes no fact")

		facts.Visible = []string{"MIG-a"}
		assert.NotContains(t, play(facts, Job{}, "0 1 2 3m"), "by UUID", name)
	}
}

func TestDeviceFileWithNoGPUBehindItIsNoUnmanagedCard(t *testing.T) {
	for constrained, opens := range map[bool]inventory.Access{true: may(1, 3), false: all} {
		assert.Equal(t, "driver, claim [1]", play(besideUnmanaged([]int{0, 1, 2}, constrained, "1", opens), Job{}, "0 1 2"), constrained)
	}
}

func TestSharedGPUBesideAnUnmanagedCardIsAlsoNamedByUUID(t *testing.T) {
	facts := besideUnmanaged([]int{0, 1, 3}, true, "2", may(2, 3))
	facts.Shard, facts.Node.Slurm.Gres = true, "gpu:3,shard:6"
	assert.Regexp(t, `^driver, unchanged \[3]: .* by UUID$`, play(facts, Job{}, "2 3"))

	facts = besideUnmanaged([]int{0, 1, 3}, true, "", all)
	facts.Node.Slurm.Gres = "gpu:no_consume:3"
	assert.Regexp(t, `^driver, unchanged \[0 1 3]: .* by UUID$`, play(facts, Job{}, "0 1 2 3"))
}

func TestGPUsWithoutDeviceFilesAreNeverChangedAndNoRequestIsDropped(t *testing.T) {
	const unchanged = `^job, driver, unchanged \[0 1 2 3]: gres.conf gives the node's GPUs no device files: .*nvidiaN$`
	for _, constrained := range []bool{true, false} {
		for _, forged := range []string{"", "0"} {
			facts := besideUnmanaged([]int{inventory.NoCard, inventory.NoCard}, constrained, forged, all)
			facts.Ask.Source, facts.Node.Slurm.GresConf.NoDevices = FromVariable, true
			assert.Regexp(t, unchanged, play(facts, Job{Assigned: "1"}, "0 1 2 3"))
			assert.Regexp(t, unchanged, play(facts, Job{Err: assert.AnError}, "0 1 2 3"))
			assert.Equal(t, "job, nothing", play(facts, Job{}, "0 1 2 3"), "a job with no GPU")
		}
	}
}

func TestWithoutSlurmConfOnlyADeviceCgroupAllowsAChange(t *testing.T) {
	unreadable := slurmconf.Node{Err: errors.New("cannot read slurm.conf")}
	for _, assigned := range []string{"1", "0,1,2,3"} {
		facts := factsOf(Ask{Request: shared}, Grant{Assigned: assigned}, unreadable, all)
		assert.Regexp(t, `^driver, unchanged \[0 1 2 3]: cannot read slurm.conf`, play(facts, Job{}, "0 1 2 3"))
	}
	assert.Equal(t, "driver, claim [1]", play(factsOf(Ask{Request: shared}, Grant{Assigned: "1"}, unreadable, may(1)), Job{}, "1"))
}

func TestUnderEnvUUIDTheCardsAreThoseThatSlurmHasNamed(t *testing.T) {
	const unknownOrder = `unchanged .*: under Flags=env_uuid.*`
	for name, c := range map[string]struct{ detect, gpus, visible, want string }{
		"by device number":             {"nvidia", "2 0 3 1", "GPU-1", `claim \[1]`},
		"the job-wide mode":            {"nvidia", "2 0 3 1", "", `claim \[1]`},
		"models do not matter":         {"nvidia", "2 0 3x 1", "", `claim \[1]`},
		"in NVML's order":              {"nvml", "2 0 3 1", "", `claim \[0]`},
		"either way":                   {"full", "0 1 2 3", "", `claim \[1]`},
		"one of two ways":              {"full", "2 0 3 1", "", unknownOrder},
		"the UUID shows which":         {"full", "2 0 3 1", "GPU-0", `claim \[0]`},
		"slurmd has not read the flag": {"nvidia", "2 0 3 1", "1", `claim \[0]`},
		"a card has gone":              {"nvidia", "2 3 1", "", unknownOrder},
		"the same, with a UUID":        {"nvidia", "2 3 1", "GPU-1", `unchanged .*names other GPUs.*`},
	} {
		facts := factsOf(Ask{Request: shared}, Grant{Assigned: "1", Visible: strings.Fields(c.visible)}, withGres("gpu:4"), all)
		facts.Node.Slurm.GresConf = slurmconf.GresConf{AutoDetect: c.detect, EnvUUID: true}
		assert.Regexp(t, "^driver, "+c.want+"$", play(facts, Job{}, c.gpus), name)
	}
}

func TestStepWithNoRequestNeedsItsJobsGPUsOnlyForARepair(t *testing.T) {
	facts := factsOf(Ask{}, Grant{}, withGres("gpu:4"), all)
	facts.AwaitsRepair = true
	assert.Equal(t, "job, nothing", play(facts, Job{Assigned: "0,1,2,3"}, ""))
	assert.Equal(t, "job, never refuses, nothing", play(facts, Job{Assigned: "1"}, ""))
	assert.Equal(t, "job, nothing", play(facts, Job{Err: assert.AnError}, ""))
	facts.Ask.JobWide = true
	assert.Equal(t, "job, nothing", play(facts, Job{}, ""))
	facts.AwaitsRepair = false
	assert.Equal(t, "nothing", play(facts, Job{}, ""))
}

func TestNodeOnWhichNoClaimCanBeMadeRefusesOnlyStepsWithAGPU(t *testing.T) {
	facts := factsOf(Ask{Request: shared}, Grant{}, withGres("gpu:4"), may())
	facts.Err = errors.New("unsafe")
	assert.Equal(t, "nothing", play(facts, Job{}, ""))
	facts.Assigned, facts.Tasks = "1", tasks(may(1))
	assert.Equal(t, "refuse: cannot set the GPUs to shared: unsafe", play(facts, Job{}, ""))
}

func TestCheckedGPUMustHaveTheModeAlready(t *testing.T) {
	d := node{List: "0", Worker: all, Tasks: tasks(all), GPUs: listed("0 1 2 3x")}.decide()
	has := func(mode nvidia.Mode, err error) func(string) (nvidia.Mode, error) {
		return func(string) (nvidia.Mode, error) { return mode, err }
	}
	assert.NoError(t, d.Verify(nvidia.GPU{}, has(nvidia.Shared, nil)))
	assert.NoError(t, d.Verify(nvidia.GPU{MIG: true}, has(nvidia.Exclusive, nil)))
	assert.ErrorContains(t, d.Verify(nvidia.GPU{}, has(nvidia.Exclusive, nil)), "so it stays exclusive: export CUDA_DEVICE_ORDER")
	assert.ErrorIs(t, d.Verify(nvidia.GPU{}, has(nvidia.Shared, assert.AnError)), assert.AnError)
}

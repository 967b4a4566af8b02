package main

import (
	"fmt"
	"slices"
	"strings"
)

// job is what a user submits. Each element of an array is one.
type job struct {
	name    string
	user    string
	command string // srun, sbatch or salloc
	nodes   []*node
	tasks   int // on each node
	shape   shape
	gres    map[string]int // for byGres: the count of each type, or of ""
	mode    mode
	route   route
	viz     bool

	array             string // the name that its elements share
	element, elements int

	head *step // the srun itself, the script, or salloc's shell
}

// shape is how a job asks for GPUs.
type shape int

const (
	byGres shape = iota
	perTask
	wholeNode
	noGPU
	shard
)

// route is how a request is written.
type route int

const (
	option          route = iota
	directive             // an #SBATCH line
	variable              // SLURM_GPU_CMODE
	commandVariable       // SBATCH_GPU_CMODE or SALLOC_GPU_CMODE
)

type step struct {
	name     string
	job      *job
	nodes    []*node
	tasks    int    // on each node
	gpus     string // srun's option
	mode     mode   // its own
	route    route
	terminal bool // it does not start from the job's script or shell
	overlap  bool
}

func (st *step) isScript() bool { return st == st.job.head && st.job.command == "sbatch" }

func (s *site) drawMode(d dice) mode {
	if wanted := pick(d, shared, shared, shared, shared, prohibited, prohibited, exclusive, mps, mps); slices.Contains(s.allow, wanted) || d.percent(10) {
		return wanted
	}
	return pick(d, s.allow...)
}

// drawJobs returns one job, or the elements of an array.
func (s *site) drawJobs(d dice, name string) []*job {
	j := job{
		name: name, user: pick(d, "alice", "bob"), tasks: pick(d, 1, 1, 2),
		command: pick(d, "srun", "srun", "srun", "sbatch", "sbatch", "sbatch", "sbatch", "salloc", "salloc", "salloc"),
		nodes:   pick(d, s.nodes[:1], s.nodes[:1], s.nodes[1:], s.nodes[1:], s.nodes[:], s.nodes[:], s.nodes[:], s.nodes[:]),
		shape:   pick(d, byGres, byGres, byGres, byGres, byGres, byGres, perTask, wholeNode, wholeNode, noGPU),
		viz:     d.percent(40),
	}
	if s.shards && d.percent(25) {
		j.shape = shard
	}
	j.drawGPUs(d)
	if d.percent(65) && (!s.switches || d.percent(50)) {
		j.mode, j.route = s.drawMode(d), pick(d, option, option, option, variable)
		switch {
		case j.command == "sbatch" && d.percent(35):
			j.route = directive
		case j.command != "srun" && d.percent(10):
			j.route = commandVariable
		}
	}
	if j.command != "sbatch" || d.percent(80) {
		return []*job{j.withHead()}
	}
	var elements []*job
	j.array, j.elements = name+"_", pick(d, 2, 2, 3)
	for j.element = 1; j.element <= j.elements; j.element++ {
		j.name = fmt.Sprint(j.array, j.element)
		elements = append(elements, j.withHead())
	}
	return elements
}

func (j job) withHead() *job {
	j.head = &step{name: j.name, job: &j, nodes: j.nodes, tasks: j.tasks, mode: j.mode, route: j.route}
	if j.command == "sbatch" {
		j.head.nodes, j.head.tasks = j.nodes[:1], 1
	}
	return &j
}

// most returns how many GPUs of a type the job can have on each of its nodes.
func (j *job) most(kind string) int {
	return min(j.nodes[0].count(kind), j.nodes[len(j.nodes)-1].count(kind))
}

func (j *job) drawGPUs(d dice) {
	kind := pick(d, "", "a", "b")
	switch {
	case j.shape == perTask:
		j.tasks = min(j.tasks, j.most(""))
	case j.shape != byGres:
	case j.most("a") > 0 && j.most("b") > 0 && d.percent(30):
		j.gres = map[string]int{"a": 1, "b": 1}
	case j.most(kind) > 0:
		j.gres = map[string]int{kind: min(pick(d, 1, 1, 1, 1, 1, 2, 2, 4), j.most(kind))}
	default:
		j.gres = map[string]int{"": 1}
	}
}

// needs returns the GPUs that the job takes on each node: of a type, or of any for "".
func (j *job) needs() map[string]int {
	return map[shape]map[string]int{byGres: j.gres, perTask: {"": j.tasks}, shard: {"": 1}}[j.shape]
}

func (j *job) gpuOption() string {
	var gres []string
	for _, kind := range []string{"", "a", "b"} {
		if j.gres[kind] > 0 {
			gres = append(gres, gpuGres(kind, j.gres[kind]))
		}
	}
	return map[shape]string{
		byGres: "--gres=" + strings.Join(gres, ","), perTask: "--gpus-per-task=1", wholeNode: "--exclusive", shard: "--gres=shard:1",
	}[j.shape]
}

func gpuGres(kind string, count int) string {
	return strings.Replace(fmt.Sprintf("gpu:%s:%d", kind, count), "::", ":", 1)
}

func (s *site) drawStep(d dice, j *job, name string) *step {
	st := &step{
		name: name, job: j, nodes: pick(d, j.nodes, j.nodes[len(j.nodes)-1:]), tasks: pick(d, 1, j.tasks),
		terminal: j.command == "srun" || d.percent(20),
	}
	st.overlap = st.terminal || d.percent(30)
	if d.percent(40) {
		st.mode, st.route = s.drawMode(d), pick(d, option, option, option, variable)
	}
	switch share := pick(d, "all", "all", "all", "some", "some", "none", "none", "none"); {
	case j.shape == perTask: // Slurm refuses --gres=none beside the --gpus-per-task that a step inherits
		st.gpus = j.gpuOption()
	case share == "none":
		st.gpus = "--gres=none"
	case share == "some" && j.shape == wholeNode:
		st.gpus = "--gres=gpu:1"
	case share == "some" && j.shape == byGres:
		kinds := slices.DeleteFunc([]string{"", "a", "b"}, func(kind string) bool { return j.gres[kind] == 0 })
		st.gpus = "--gres=" + gpuGres(pick(d, kinds...), 1)
	}
	return st
}

func placement(nodes []*node, tasks int) string {
	names := nodes[0].name
	if len(nodes) > 1 {
		names += "," + nodes[1].name
	}
	return fmt.Sprintf("-N%d -w %s -n%d --ntasks-per-node=%d", len(nodes), names, tasks*len(nodes), tasks)
}

// asking returns a command with its request. A directive is in the script.
func asking(command string, wanted mode, how route) string {
	switch {
	case wanted == "" || how == directive:
		return command
	case how == variable:
		return fmt.Sprint("SLURM_GPU_CMODE=", wanted, " ", command)
	case how == commandVariable:
		return fmt.Sprint(strings.ToUpper(command), "_GPU_CMODE=", wanted, " ", command)
	}
	return fmt.Sprint(command, " --gpu_cmode=", wanted)
}

func words(all ...string) string { return strings.Join(strings.Fields(strings.Join(all, " ")), " ") }

// commandLine submits the job. An array is held, and each element is released in its turn.
func (j *job) commandLine() string {
	line := words(asking(j.command, j.mode, j.route), "-Q", placement(j.nodes, j.tasks), j.gpuOption())
	if j.viz {
		line += " -p Viz"
	}
	switch {
	case j.command == "srun":
		return words("SOAK_STEP="+j.name, line, "puppet task")
	case j.command == "salloc":
		return words("SOAK_STEP="+j.name, line, "puppet shell")
	case j.array != "":
		line = words("SOAK_STEP="+j.array, line, fmt.Sprintf("--hold --array=1-%d -o %s%%a.err", j.elements, j.array))
	default:
		line = words("SOAK_STEP="+j.name, line, "-o", j.name+".err")
	}
	script := `#!/bin/sh\n`
	if j.route == directive {
		script += fmt.Sprintf(`#SBATCH --gpu_cmode=%s\n`, j.mode)
	}
	return fmt.Sprintf(`%s --requeue <<<$'%sexec puppet script'`, strings.Replace(line, " -Q", " --parsable", 1), script)
}

func (st *step) commandLine(jobID string) string {
	line := words("SOAK_STEP="+st.name, asking("srun", st.mode, st.route), "-Q", placement(st.nodes, st.tasks), st.gpus)
	if st.terminal {
		line += " --jobid=" + jobID
	}
	if st.overlap {
		line += " --overlap"
	}
	return line + " puppet task"
}

package test

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

func TestPromiseAsynchronousStepIsMetOrRefused(t *testing.T) {
	needSlurm(t, 2605, "srun --async")
	withAndWithoutDeviceCgroup(t, cluster.Options{Conf: []string{"SlurmctldParameters=enable_stepmgr"}}, func(t *testing.T, r *rig.Rig) {
		async := func(options string) string {
			r.Batch("sbatch -w n1 --gres gpu:1", "srun --async "+options+" sh -c 'cuda-modes >async'; until [ -s async ]; do sleep 0.1; done")
			defer r.OK("rm async")
			return r.Read("async")
		}
		assert.Equal(t, "modes shared", async("--gpu_cmode=shared"))
		assert.Equal(t, "modes prohibited", async("--export=PATH --gpu_cmode=prohibited"))
	})
}

// way is how a job asks.
type way struct {
	by      string // option or variable
	command string // srun, sbatch, salloc, or jobid for salloc --no-shell and then srun --jobid
	gpus    string // one of shapes
}

const noGPU = ""

var shapes = []string{"--gres=gpu:1", "--gpus-per-task=1", "--exclusive", noGPU}

// typed reports whether the command that runs the program, or its script, was itself given the option.
func (w way) typed() bool { return w.by == "option" && (w.command == "srun" || w.command == "sbatch") }

// judge runs cuda-modes as two tasks on two nodes, and in the script if there is one.
func (w way) judge(r *rig.Rig, mode string) (rig.Verdict, string) {
	job := func(command string) string {
		if w.by == "variable" {
			return "SLURM_GPU_CMODE=" + mode + " " + command + " -Q -N2 -n2 " + w.gpus
		}
		return command + " -Q -N2 -n2 --gpu_cmode=" + mode + " " + w.gpus
	}
	script, count := map[string]string{
		"srun":   job("srun") + " cuda-modes",
		"salloc": job("salloc") + " srun cuda-modes",
		"jobid":  job("salloc") + " --no-shell; job=$(squeue -ht R -o %i); srun -n2 --jobid $job cuda-modes; scancel $job",
		"sbatch": job("sbatch") + " -o out --wrap 'cuda-modes; srun cuda-modes'",
	}[w.command], 2
	result := r.Run(script)
	r.AllEnded()
	output := lines(result.Out, result.Err)
	if w.command == "sbatch" {
		output, count = lines(output, r.Read("out")), 3
	}
	return rig.Judge(output, mode, count), output
}

// site is a cluster whose GPUs are exclusive.
type site struct {
	cluster.Options
	prepare   func(*rig.Rig) // runs once slurmd does
	mayRefuse func(way) bool // all other cells must be met
	shapes    []string       // if not all
}

func always(way) bool { return true }

// sites returns two ordinary ones, which so run on every Slurm and cgroup version, and those that test/soak does not draw.
func sites() map[string]site {
	onEachNode := func(script string) func(*rig.Rig) {
		return func(r *rig.Rig) { r.Admin(r.N1, script); r.Admin(r.N2, script) }
	}
	// Jobs start sooner under Slurm's default.
	const noFlags = "PrologFlags="
	return map[string]site{
		"the usual site":   {},
		"Slurm's defaults": {Options: slurmsDefaults},
		// With --gpus-per-task, the slurmstepd of 26.05 crashes there, also without the plugin.
		"no_consume": {Options: cluster.Options{Gres: "gpu:no_consume:4", NoDeviceCgroup: true}, mayRefuse: always, shapes: []string{"--gres=gpu:1", "--exclusive", noGPU}},
		"another GRES is no_consume": {Options: cluster.Options{
			Gres: "gpu:4,gpumem:no_consume:24G", Conf: []string{"GresTypes=gpu,gpumem", noFlags}, NoDeviceCgroup: true,
			GresConf: "Name=gpu File=/dev/nvidia[0-3]\nName=gpumem Count=24G Flags=CountOnly",
		}},
		"no GRES": {
			Options:   cluster.Options{Gres: "tmp:1", GresConf: "Name=tmp Count=1", Conf: []string{"GresTypes=tmp", noFlags}},
			mayRefuse: always, shapes: []string{"--exclusive", noGPU},
		},
		// Slurm denies the device numbers that the files had when slurmd started.
		"the device cgroup has failed": {
			Options: noContain, mayRefuse: func(w way) bool { return w.gpus != "--exclusive" },
			prepare: onEachNode("for n in 0 1 2 3; do rm /dev/nvidia$n; mknod -m 666 /dev/nvidia$n c 120 $n; done"),
		},
	}
}

// allowed lists the verdicts with which a cell passes.
func (s site) allowed(name string, w way) []rig.Verdict {
	verdicts := []rig.Verdict{rig.Met}
	unassigned := name == "no_consume" || name == "no GRES"
	canOpenAll := s.NoDeviceCgroup || unassigned || name == "the device cgroup has failed"
	switch {
	// Nothing to set: a device cgroup leaves the step no GPU, or a CPU job has only inherited the request.
	case w.gpus == noGPU && !canOpenAll:
		return []rig.Verdict{rig.NoGPU}
	case w.gpus == "--exclusive" && !canOpenAll && w.command != "sbatch":
		verdicts = append(verdicts, rig.NoGPU)
	case w.gpus == noGPU && !unassigned && !w.typed():
		return []rig.Verdict{rig.WrongMode}
	// The user has forgotten --gres.
	case w.gpus == noGPU && !unassigned:
		return []rig.Verdict{rig.Refused}
	}
	if s.mayRefuse != nil && s.mayRefuse(w) {
		verdicts = append(verdicts, rig.Refused)
	}
	// Out of our reach: without PrologFlags, no node hears of the request of a job that has no step.
	// The other such limit is a process that Slurm did not start.
	if w.command == "jobid" && slices.Contains(s.Conf, "PrologFlags=") {
		verdicts = append(verdicts, rig.WrongMode)
	}
	return verdicts
}

// test/clients has the cells with mpirun and mpiexec.
func TestPromiseRequestIsMetOrRefused(t *testing.T) {
	t.Parallel()
	for name, s := range sites() {
		t.Run(name, func(t *testing.T) {
			if s.shapes == nil {
				s.shapes = shapes
			}
			s.Lookout, s.Plugin = true, "default=previous"
			r := rig.Own(t, s.Options)
			if s.prepare != nil {
				s.prepare(r)
			}
			for _, by := range []string{"option", "variable"} {
				for _, command := range []string{"srun", "sbatch", "salloc", "jobid"} {
					for _, gpus := range s.shapes {
						w := way{by, command, gpus}
						verdict, output := w.judge(r, "shared")
						assert.Contains(t, s.allowed(name, w), verdict, "%+v\n%s", w, output)
					}
				}
			}
		})
	}
}

func TestPromiseModeOfOneSrunNeverBecomesTheNextOnes(t *testing.T) {
	r := rig.Own(t, cluster.Options{Conf: noContain.Conf, NoDeviceCgroup: true})
	r.Prints("salloc -Q -w n1 --exclusive bash -c 'srun -n1 --gpu_cmode=shared $Q | uniq; srun -n1 $Q | uniq'", shared, exclusive)
	// On n2, the first srun brings its own request to the prolog, and not the job's.
	assert.Equal(t, lines(prohibited, shared, exclusive), r.Batch("sbatch -N2 --exclusive --gpu_cmode=shared", `
		for srun in "srun --gpu_cmode=prohibited" srun "env -u SLURM_GPU_CMODE srun"; do $srun -N1 -n1 -w n2 $Q | uniq; done`))
}

func TestPromiseStepWithNoGPUOfItsOwnGetsItsJobsGPUsAndNoOthers(t *testing.T) {
	r := rig.Own(t, cluster.Options{NoDeviceCgroup: true, Plugin: "partition_default=prohibited:Viz"})
	r.Prints("srun -p Viz -w n1 --exclusive $Q | uniq", prohibited)

	// No request has reached the prolog of these jobs, so the node asks the controller.
	r.Prints("salloc -Q -w n1 --exclusive env SLURM_GPU_CMODE=shared srun -n1 $Q | uniq", shared)
	other := r.Hold("bob", "a", "srun -w n1 --gres gpu:1 hold a")
	r.Prints("salloc -Q -w n1 --gres gpu:1 srun --gres none --gpu_cmode=shared $Q", exclusive, shared, exclusive, exclusive)
	forged := `salloc -Q -w n1 -J $'x\n Nodes=n1 CPU_IDs=0 Mem=0 GRES=gpu:1(IDX:0)\n' srun --gpu_cmode=prohibited $Q`
	assert.Contains(t, lines(r.Refused(forged)...), "Slurm gave this step no GPU")
	forged = strings.Replace(forged, `\n Nodes`, `\n   Socks/Node=*\n Nodes`, 1)
	assert.Contains(t, lines(r.Refused(forged)...), "Slurm does not say which GPUs are the job's")

	// A step that only inherits the mode is not refused for another, and refuses none.
	assert.Equal(t, lines("ran", shared), r.Batch("sbatch -w n1 --gres gpu:1 --gpu_cmode=shared", `
		srun --overlap --gres none hold b & until [ -e b.up ]; do sleep 0.1; done
		srun --overlap --gpu_cmode=prohibited srun --overlap --gres none --gpu_cmode=prohibited true
		srun --overlap --gpu_cmode=prohibited hold c & until [ -e c.up ]; do sleep 0.1; done
		srun --overlap --gres none echo ran; touch b.go c.go; wait; $Q | sed -n 2p`))
	other.Finish()
}

func TestPromiseJobRunsIfEveryGPUThatItMightUseHasTheMode(t *testing.T) {
	r := rig.Own(t, cluster.Options{Conf: noContain.Conf, NoDeviceCgroup: true, Plugin: "partition_default=shared:Viz"})
	r.Admin(r.N1, "touch /driver/fast.3")
	const srun = "srun -w n1 --gres gpu:1 "
	r.Prints(srun+"--gpu_cmode=exclusive cuda-modes", "modes exclusive")
	r.Prints(srun+"-p Viz cuda-modes", "modes exclusive")
	assert.Zero(t, r.N1.Calls("nvmlDeviceSetComputeMode"))
	assert.Contains(t, lines(r.Refused(srun+"--gpu_cmode=shared cuda-modes")...), "export CUDA_DEVICE_ORDER=PCI_BUS_ID")
	r.Prints("CUDA_DEVICE_ORDER=PCI_BUS_ID "+srun+"--gpu_cmode=shared cuda-modes", "modes shared")
	r.Prints("sbatch -Q -w n1 --gres gpu:1 -o out --export=ALL,CUDA_DEVICE_ORDER=PCI_BUS_ID --gpu_cmode=shared --wrap 'srun --gres none echo ran'")
	r.AllEnded()
	assert.Equal(t, "ran", r.Read("out"))
}

func TestPromiseGPUOfAShardJobIsNotChangedForAWholeGPUJob(t *testing.T) {
	t.Parallel()
	for name, options := range map[string]cluster.Options{"with Type=": sharing("shard"), "without": untypedShards()} {
		t.Run(name, func(t *testing.T) {
			r := rig.Own(t, options)
			shard := r.Hold("bob", "a", "srun -w n1 --gres shard:1 bash -c '$U; hold a'")
			result := r.Try("srun -w n1 --gres gpu:1 --gpu_cmode=prohibited $U")
			shards, _, _ := strings.Cut(shard.Finish().Out, ",")
			assert.NotContains(t, changes(r.N1, "prohibited"), shards)
			check := r.N1.Root("gpu-cmode check").Err
			if name == "without" && cluster.Slurm() < 2311 {
				assert.Contains(t, result.Err, "give the node's GPUs a Type= or Cores= in gres.conf")
				assert.Contains(t, check, "give the node's GPUs a Type= or Cores=")
			} else {
				assert.Contains(t, result.Out, prohibited, result)
				assert.NotContains(t, check, "Type=")
			}
		})
	}
}

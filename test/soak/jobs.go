package main

import (
	"fmt"
	"math/rand/v2"
	"strings"
	"time"
)

// job is one submission. Its script waits until the job has run.
type job struct {
	name      string
	script    string
	harm      string        // one of harms, or empty
	harmAfter time.Duration // the submission
	mayRefuse bool          // two of its steps may contend for a GPU
}

// In a shape, %a and %b are modes, %g is a count of GPUs, %t a short time, %n the job's name.
var shapes = []string{
	"srun -J %n --gres gpu:%g probe exclusive %t",
	"srun -J %n -n3 -N1 --gres gpu:%g --gpu_cmode=%a bash -c 'probe %a 0.$SLURM_PROCID'",
	"srun -J %n -n %g --gpus-per-task=1 --gpu_cmode=%a probe %a %t",
	"SLURM_GPU_CMODE=%a srun -J %n -N2 --gres gpu:%g probe %a %t",
	"sbatch -J %n --gres gpu:%g --gpu_cmode=%a --wrap 'probe %a && srun --gpu_cmode=%b probe %b %t && srun probe %a && probe %a" + batchEnd,
	"sbatch -J %n -N2 --gres gpu:%g --gpu_cmode=%a --wrap 'srun --gres gpu:1 --gpu_cmode=%b probe %b %t && probe %a" + batchEnd,
	"salloc -J %n --gres gpu:%g --gpu_cmode=%a bash -c 'srun --overlap probe %a %t & srun --overlap --gres gpu:1 probe %a 0.1 && wait $!'",
	"sbatch -J %n --gres gpu:%g --wrap 'probe exclusive %t && srun --gpu_cmode=%a probe %a && srun probe exclusive" + batchEnd,
	"srun -J %n -n2 -N1 --gres gpu:%g --gpu_cmode=mps probe mps %t",
	"sbatch -J %n -N1 -n %g --gres gpu:%g --gpu_cmode=mps --wrap 'probe mps && srun --gpus-per-task=1 probe mps %t" + batchEnd,
	"sbatch -J %n -N2 --gres gpu:%g --gpu_cmode=mps --wrap 'srun --overlap probe mps 0.1 & a=$!; srun --overlap probe mps %t & b=$!; " +
		"srun --overlap probe mps && wait $a && wait $b" + batchEnd,
	"salloc -J %n -N2 --gres gpu:%g --gpu_cmode=mps bash -c 'srun --overlap probe mps %t & srun --overlap probe mps 0.1 && wait $!'",
	contending,
}

// An administrator does these to a job whose id is $job. Only after the last must it succeed.
var harms = []string{
	"scancel $job", "scancel $job", "scancel -f -s KILL $job", "scancel -s INT $job", "scancel -f -s USR1 $job", suspension,
}

const (
	// Only once a step exists: with or without the plugin, an srun whose job is suspended before that hangs.
	suspension = `{ while [ "$(squeue -hj $job)" ] && ! squeue -h --steps -j $job -o %i | grep -qv extern; do sleep 0.05; done
		scontrol suspend $job; } && sleep 3 && scontrol resume $job`
	contending = "salloc -J %n --gres gpu:%g bash -c 'srun --overlap --gpu_cmode=%a probe %a %t & srun --overlap --gpu_cmode=%b probe %b %t && wait $!'"
	// sbatch --wait would sleep for seconds.
	batchEnd = ` && touch %n.ok' -o %n.out; while [ "$(squeue -hn %n)" ]; do sleep 0.2; done; cat %n.out >&2; [ -e %n.ok ]`
)

func randomJob(random *rand.Rand, number int) job {
	modes := []string{"shared", "exclusive", "prohibited"}
	shape := shapes[random.IntN(len(shapes))]
	j := job{name: fmt.Sprint("soak", number), mayRefuse: shape == contending}
	j.script = strings.NewReplacer(
		"%n", j.name, "%a", modes[random.IntN(3)], "%b", modes[random.IntN(3)],
		"%g", fmt.Sprint(1+random.IntN(2)), "%t", fmt.Sprint("0.", random.IntN(3)),
	).Replace(shape)
	if random.IntN(3) == 0 {
		j.harm, j.harmAfter = harms[random.IntN(len(harms))], time.Duration(1+random.IntN(1000))*time.Millisecond
	}
	if j.harm == suspension {
		j.harmAfter = 100*time.Millisecond + j.harmAfter/5 // before the job can end
	}
	return j
}

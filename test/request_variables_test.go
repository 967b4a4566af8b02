package test

import (
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/internal/config"
	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

func TestDirectiveTakesTheOption(t *testing.T) {
	assert.Equal(t, prohibited, rig.Usual(t).Batch("sbatch", "#SBATCH --gres gpu:1\n#SBATCH --gpu_cmode=prohibited\n$Q"))
}

func TestHelpNamesTheSiteDefault(t *testing.T) {
	r := rig.Usual(t)
	for args, ending := range map[string]string{
		"":                          "is the GPU's previous mode",
		"default=exclusive":         "is exclusive",
		"default=shared":            "is shared",
		"DEFAULT=Prohibited\r":      "is prohibited",
		"default=exclusive_process": "is exclusive",
		"default=Exclusive-Process allow=MPS,shared":        "is exclusive",
		"default=previous":                                  "is the GPU's previous mode",
		"default=shared node_default=exclusive:mps1":        "depends on where the job runs",
		"allow=shared node_allow=prohibited:mps1":           "is the GPU's previous mode",
		"allow=none node_allow=shared:n2 NODE_ALLOW=mps:n1": "depends on where the job runs",
		"node_allow=:n1":                                    "depends on where the job runs",
		"Partition_Default=shared:Viz":                      "depends on where the job runs",
	} {
		// The help is written in C, and must agree with the rules.
		settings, err := config.Parse(strings.Split(args, " "))
		require.NoError(t, err)
		if !strings.HasPrefix(ending, "depends") {
			require.Contains(t, ending, string(settings.Default))
		}
		modes := strings.Join(slices.DeleteFunc([]string{"shared", "exclusive", "prohibited", "mps"}, func(mode string) bool {
			_, err := settings.Request(mode)
			return err != nil
		}), "|")
		r.Plugstack("required gpu_cmode.so " + args)
		for _, command := range []string{"srun", "sbatch", "salloc"} {
			help := strings.Join(strings.Fields(r.Run(command+" --help").Out), " ")
			assert.Contains(t, help, "--gpu_cmode=<"+modes+"> Put the job's GPUs in this "+
				"compute mode while it runs. Default "+ending+" ", args)
		}
	}
}

func TestBadValueIsRefusedBeforeTheJobExists(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	const choices = ": use shared, exclusive or prohibited"
	for value, want := range map[string]string{
		"exlusive":            `unknown mode "exlusive"`,
		"":                    `unknown mode ""`,
		"default":             `unknown mode "default" (NVIDIA means shared by it; for this site's default, ask for no mode)`,
		"3":                   `unknown mode "3" (tools disagree on what the numbers mean)`,
		`$'%s%n\nok\e[2J'`:    `unknown mode "%s%n\nok\x1b[2J"`,
		"$(printf x%099999d)": `unknown mode "x` + strings.Repeat("0", 63) + `"...`,
	} {
		for command, rest := range map[string]string{"srun": "true", "salloc": "true", "sbatch": "--wrap true"} {
			result := r.Run(command + " --gres gpu:1 --gpu_cmode=" + value + " " + rest)
			assert.Equal(t, cluster.Result{Err: command + ": error: gpu_cmode: " + want + choices, Code: 1}, result)
		}
	}
	require.Equal(t, "No jobs in the system", r.Run("scontrol show job").Out)
}

func TestEverySpellingIsUnderstood(t *testing.T) {
	r := rig.Usual(t)
	for option, mode := range map[string]string{
		"--gpu_cmode=SHARED":                        shared,
		"--gpu_cmode Prohibited":                    prohibited,
		"--gpu-cmode=shared":                        shared,
		"--gpu-cmode shared --gpu_cmode prohibited": prohibited,
		"--gpu_cmode shared --gpu-cmode prohibited": prohibited,
	} {
		r.Prints("srun --gpus 1 --gpu-bind=none "+option+" $Q", mode)
	}
	r.N1.SetModes("SEEE")
	r.Prints("srun -w n1 --gpus=1 --gpu_cmode=Exclusive_Process $Q", exclusive)
	r.N1.SetModes("SEEE")
	r.Prints("srun -w n1 --gpus=1 --gpu_cmode=Exclusive-Process $Q", exclusive)
}

func TestInnerChoiceWinsInEitherSpelling(t *testing.T) {
	r := rig.Usual(t)
	const inner = "srun --gpu_cmode=prohibited $Q; srun --gpu-cmode=prohibited $Q; SLURM_GPU_CMODE=prohibited srun $Q; srun $Q"
	for _, outer := range []string{"--gpu_cmode=shared", "--gpu-cmode=shared"} {
		want := []string{prohibited, prohibited, prohibited, shared}
		assert.Equal(t, lines(want...), r.Batch("sbatch --gres gpu:1 "+outer, inner))
		r.Prints("salloc --gres gpu:1 "+outer+" bash -c '"+inner+"'", want...)
	}
	assert.Equal(t, shared, r.Batch("sbatch --gres gpu:1 --gpu_cmode=shared", "#SBATCH --gpu-cmode=prohibited\n$Q"))
	assert.Equal(t, shared, r.Batch("sbatch --gres gpu:1 --gpu-cmode=shared", "#SBATCH --gpu_cmode=prohibited\n$Q"))
}

func TestVariableAsksLikeTheOption(t *testing.T) {
	r := rig.Usual(t)
	r.Prints("SLURM_GPU_CMODE=Shared srun --gres gpu:1 $Q", shared)
	r.Prints("SLURM_GPU_CMODE= srun --gres gpu:1 $Q", exclusive)
	r.Prints("SLURM_GPU_CMODE=bad srun --gres gpu:1 --gpu_cmode=shared $Q", shared)
	const warning = `SLURM_GPU_CMODE: unknown mode "bad": use shared, exclusive or prohibited; a step with a GPU will fail`
	for _, submit := range []string{"srun true", "salloc true", "sbatch -o /dev/null --wrap true"} {
		result := r.Try("SLURM_GPU_CMODE=bad " + submit)
		assert.Zero(t, result.Code)
		assert.Equal(t, []string{warning}, rig.Messages(result.Err), submit)
	}
	r.Prints("SLURM_SPANK__SLURM_SPANK_OPTION_gpu_cmode_gpu_cmode=shared srun --gres gpu:1 $Q", shared)
	assert.Equal(t, shared, r.Batch("SLURM_GPU_CMODE=shared sbatch --gres gpu:1", "$Q"))
	assert.Equal(t, "ran", r.Batch("SLURM_GPU_CMODE=bad sbatch 2>/dev/null", "echo ran"))

	assert.Equal(t, []string{warning, `n1: unknown mode "bad": use shared, exclusive or prohibited`},
		r.Refused("SLURM_GPU_CMODE=bad srun -w n1 --gres gpu:1 $Q"))
	huge := r.Refused("SLURM_GPU_CMODE=shared$(printf %099999d) srun -w n1 --gres gpu:1 $Q")
	require.Len(t, huge, 2)
	assert.Regexp(t, `^n1: unknown mode ".{64}"\.\.\.: use shared`, huge[1])
}

func TestRequestSurvivesEveryExport(t *testing.T) {
	r := rig.Usual(t)
	const query = "/usr/bin/" + cluster.Q
	r.OK(`printf 'A=b\0' >env`)
	for _, export := range []string{"--export=NONE", "--export=HOME", "--export=ALL,SLURM_GPU_CMODE=prohibited"} {
		r.Prints("srun --gres gpu:1 --gpu_cmode=shared "+export+" "+query, shared)
	}
	for _, export := range []string{"--export=NONE", "--export=HOME", "--export=ALL,SLURM_GPU_CMODE=prohibited", "--export-file=env"} {
		out := r.Batch("sbatch -N2 --gres gpu:1 --gpu_cmode=shared "+export, query+"; /usr/bin/srun "+query)
		assert.Equal(t, lines(shared, shared, shared), out, export)
	}
}

func TestJobSubmittedFromAJobInheritsUnlessTheVariableIsUnset(t *testing.T) {
	r := rig.Usual(t)
	r.Batch("sbatch --gpu_cmode=shared", `
		sbatch --gres gpu:1 -o inherited --wrap '$Q'
		env -u SLURM_GPU_CMODE sbatch --gres gpu:1 -o dropped --wrap '$Q'`)
	r.AllEnded()
	assert.Equal(t, []string{shared, exclusive}, []string{r.Read("inherited"), r.Read("dropped")})
}

func TestScrontabRefusesTheOption(t *testing.T) {
	r := rig.Usual(t)
	// Debian does not ship scrontab, which parses options as sbatch does.
	assert.Equal(t, []string{"scrontab would drop --gpu_cmode: start the command with srun --gpu_cmode=MODE"},
		r.Refused("exec -a scrontab sbatch --gpu_cmode=shared --wrap true"))
	if r.Run("command -v scrontab").Code == 0 {
		assert.Contains(t, r.Run("printf '#SCRON --gpu_cmode=shared\\n@daily true\\n' | scrontab -").Err, "scrontab would drop")
		assert.True(t, r.Empty())
	}
}

func TestSbatchAndSallocHaveVariablesOfTheirOwn(t *testing.T) {
	r := rig.Usual(t)
	const all = "SLURM_GPU_CMODE=exclusive SBATCH_GPU_CMODE=shared SALLOC_GPU_CMODE=prohibited "
	assert.Equal(t, lines(shared, shared), r.Batch(all+"sbatch --gres gpu:1", "$Q; srun $Q"))
	assert.Equal(t, shared, r.Batch(all+"sbatch --export=NONE --gres gpu:1", "/usr/bin/"+cluster.Q))
	assert.Equal(t, prohibited, r.Batch(all+"sbatch --gres gpu:1 --gpu_cmode=prohibited", "$Q"))
	r.Prints(all+"salloc --gres gpu:1 srun $Q", prohibited)
	r.Prints(all+"salloc --gres gpu:1 --gpu_cmode=shared srun $Q", shared)
	r.Prints(all+"srun --gres gpu:1 $Q", exclusive)
	assert.Equal(t, shared, r.Batch("SLURM_GPU_CMODE=shared SBATCH_GPU_CMODE= sbatch --gres gpu:1", "$Q"))
	assert.Contains(t, r.Try("SBATCH_GPU_CMODE=bad sbatch --test-only --wrap true").Err, `gpu_cmode: SBATCH_GPU_CMODE: unknown mode "bad"`)
}

func TestTaskSeesTheModeInForce(t *testing.T) {
	r := rig.Usual(t)
	r.Write("show", "#!/bin/sh\necho ${SLURM_STEP_GPU_CMODE-absent}")
	out := r.Batch("sbatch -n2 -N1 --gres gpu:1 --gpu_cmode=EXCLUSIVE_PROCESS", `./show
		srun --gpu_cmode=shared ./show
		srun -n1 --gres none ./show
		env -u SLURM_GPU_CMODE srun -n1 ./show`)
	assert.Equal(t, lines("exclusive", "shared", "shared", "absent", "exclusive"), out)
}

func TestAnotherOptionsValueIsNoRequest(t *testing.T) {
	r := rig.Usual(t)
	const sbatch = "sbatch -w n1 --gres gpu:1"
	for _, directive := range []string{`--comment "--gpu_cmode=prohibited"`, "-J --gpu_cmode=prohibited", "--comm\n#SBATCH --gpu-cmode=prohibited"} {
		assert.Equal(t, exclusive, r.Batch(sbatch, "#SBATCH "+directive+"\n$Q"), directive)
	}
	assert.Empty(t, r.N1.Changes())
}

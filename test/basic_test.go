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

// The modes as nvidia-smi prints them.
const (
	shared     = "Default"
	exclusive  = "Exclusive_Process"
	prohibited = "Prohibited"
)

func lines(each ...string) string { return strings.Join(each, "\n") }

func runExamples(r *rig.Rig) {
	r.Prints("srun --gres gpu:1 --gpu_cmode=shared $Q", shared)
	r.Prints("srun --gres gpu:1 --gpu_cmode=exclusive $Q", exclusive)
	r.Prints("srun --gres gpu:1 --gpu_cmode=prohibited $Q", prohibited)
	r.Prints("srun --gres gpu:4 --gpu_cmode=shared $Q", shared, shared, shared, shared)
	r.Prints("srun -l -N 2 --ntasks-per-node=1 --gres gpu:1 --gpu_cmode=shared $Q | sort", "0: Default", "1: Default")
}

func TestPromiseExamplesGetTheirMode(t *testing.T) {
	runExamples(rig.Usual(t))
}

func TestExclusiveIsSetOnASharedGPU(t *testing.T) {
	r := rig.Usual(t)
	r.N1.SetModes("SEEE")
	r.Prints("srun --gres gpu:1 --gpu_cmode=exclusive $Q", exclusive)
}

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

func TestGPUReturnsToTheSiteDefault(t *testing.T) {
	r := rig.Usual(t)
	r.Plugstack("required gpu_cmode.so default=shared")
	r.Prints("srun --gres gpu:2 --gpu_cmode=prohibited $Q", prohibited, prohibited)
	assert.Equal(t, "SSEE", r.N1.Modes())
	r.N1.SetModes("EEEE")
}

func TestPromiseWithNoDefaultEachGPUGetsItsOwnModeBack(t *testing.T) {
	r := rig.Usual(t)
	r.Plugstack("required gpu_cmode.so")
	r.N1.SetModes("SPEP")
	out := r.Batch("sbatch --gres gpu:3 --gpu_cmode=exclusive", "srun --gpu_cmode=shared $Q")
	assert.Equal(t, lines(shared, shared, shared), out)
	assert.Equal(t, "SPEP", r.N1.Modes())
	r.N1.SetModes("EEEE")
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

package worker

import (
	"cmp"

	"gpu_cmode/internal/config"
	"gpu_cmode/internal/decide"
)

const (
	requestVar   = "SLURM_GPU_CMODE"
	resultVar    = "SLURM_STEP_GPU_CMODE"
	partitionVar = "SLURM_JOB_PARTITION"
	// sbatch sets optionMark if it was given the option. srun passes its request to the prolog in srunsRequest.
	optionMark   = "SLURM_SPANK_GPU_CMODE_OPTION"
	srunsRequest = "SPANK_SRUN_GPU_CMODE"
)

// fallbacks carry a request that SLURM_GPU_CMODE does not, in order of precedence.
// A test checks that spank/request.c hands over the same names.
var fallbacks = []string{
	"SLURM_SPANK_GPU_CMODE", // the only one that survives sbatch --export-file
	"SLURM_SPANK__SLURM_SPANK_OPTION_gpu_cmode_gpu_cmode",
	"_SLURM_SPANK_OPTION_lua_gpu_cmode",
	"SLURM_SPANK__SLURM_SPANK_OPTION_lua_gpu_cmode",
	// A prolog's:
	"SPANK_GPU_CMODE",
	"SPANK__SLURM_SPANK_OPTION_lua_gpu_cmode",
}

// asked returns the text of the request that counts.
func (r request) asked() string {
	text := r.env[requestVar]
	if r.option != nil {
		text = cmp.Or(text, *r.option)
	}
	for _, name := range fallbacks {
		text = cmp.Or(text, r.env[name])
	}
	return text
}

// source tells a request that was typed for this command from one that may be inherited. All
// components of a heterogeneous job inherit the option, also those that need no GPU.
func (r request) source() decide.Source {
	if (r.option != nil || r.env[optionMark] != "") && r.env["SLURM_HET_SIZE"] == "" {
		return decide.FromOption
	}
	return decide.FromVariable
}

// permit returns what text asks for, unless it or plugstack.conf is wrong.
func (w worker) permit(text string) (config.Request, error) {
	if w.badSettings != nil {
		return config.Request{}, w.badSettings
	}
	return w.settings.Request(text)
}

// keepOneVariable puts a valid request into SLURM_GPU_CMODE, and removes the other variables that carry it. Inner
// steps then inherit the request by that one variable, which a user can unset.
func (w worker) keepOneVariable(task *reply) {
	if w.env[optionMark] != "" {
		task.unset(optionMark)
	}
	request, err := w.permit(w.asked())
	if err != nil {
		return
	}
	if w.env[requestVar] == "" {
		task.set(requestVar, request.String())
	}
	for _, name := range fallbacks {
		if w.env[name] != "" {
			task.unset(name)
		}
	}
}

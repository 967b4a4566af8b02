package hook

import (
	"cmp"
	"errors"
	"fmt"

	"gpu_cmode/cmode"
)

const (
	requestVar = "SLURM_GPU_CMODE"
	resultVar  = "SLURM_STEP_GPU_CMODE"
)

// fallbacks carry a request that SLURM_GPU_CMODE does not, in order of precedence.
// spank/request.c hands over the same names.
var fallbacks = []string{
	"SLURM_SPANK_GPU_CMODE", // all that sbatch --export-file leaves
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

// permit returns the mode that text asks for, unless it or plugstack.conf is wrong.
func (w *worker) permit(text string) (cmode.Mode, error) {
	if w.badSettings != nil {
		return "", w.badSettings
	}
	return w.settings.Permit(text)
}

// checkOption judges the option on the submit host.
func (w *worker) checkOption() error {
	if w.option == nil {
		return nil
	}
	mode, err := w.permit(*w.option)
	if err != nil || w.earlier == nil {
		return err
	}
	// The components of a heterogeneous job share one environment, and so one request.
	// sbatch has already sealed that environment when it reads the second component.
	if *w.earlier == "" {
		if w.client == "sbatch" {
			return errors.New("give --gpu_cmode in the first component of a heterogeneous batch job: it holds for all")
		}
		return nil
	}
	if earlier, _ := w.permit(*w.earlier); earlier != mode {
		return fmt.Errorf("the components of a heterogeneous job cannot differ in mode: give --gpu_cmode=%s in the first, or start them as separate steps", mode)
	}
	return nil
}

// unify leaves a good request in SLURM_GPU_CMODE alone, whichever way it came, so that
// inner steps inherit it, and a user can drop it, by that one variable.
func (w *worker) unify() {
	mode, err := w.permit(w.asked())
	if err != nil {
		return
	}
	if w.env[requestVar] == "" {
		w.line("set", requestVar+"="+string(mode))
	}
	for _, name := range fallbacks {
		if w.env[name] != "" {
			w.line("unset", name)
		}
	}
}

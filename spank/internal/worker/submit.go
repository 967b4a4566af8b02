package worker

import (
	"cmp"
	"errors"
	"fmt"

	"gpu_cmode/internal/config"
	"gpu_cmode/internal/decide"
)

// checkSubmission judges a request on the submit host.
func (w worker) checkSubmission(hook *reply) error {
	// A job that is submitted from inside a shard job inherits this variable, and would look like a shard
	// job. Slurm sets the variable again if the new job really has a shard.
	if w.env[decide.ShardVar] != "" {
		hook.unset(decide.ShardVar)
	}
	if w.option == nil {
		// Only a warning: a step without a GPU runs, whatever the variable holds.
		_, err := w.settings.Request(w.env[requestVar])
		if err != nil && w.env[requestVar] != "" {
			hook.warn(fmt.Sprintf("%s: %v; a step with a GPU will fail", cmp.Or(w.variable, requestVar), err))
		}
		return nil
	}
	request, err := w.permit(*w.option)
	if err != nil {
		return err
	}
	return w.checkComponent(request)
}

var errFirstComponent = errors.New("give --gpu_cmode in the first component of a heterogeneous job: it holds for all")

// checkComponent sees that the components of a heterogeneous job agree. They share one
// environment, and so one request.
func (w worker) checkComponent(request config.Request) error {
	switch {
	case w.earlier == nil:
	case *w.earlier == "":
		return errFirstComponent
	default:
		if earlier, _ := w.permit(*w.earlier); earlier != request {
			return fmt.Errorf("the components of a heterogeneous job cannot differ in mode: "+
				"give --gpu_cmode=%s in the first, or start them as separate steps", request)
		}
	}
	return nil
}

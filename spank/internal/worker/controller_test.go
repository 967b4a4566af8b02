package worker

import (
	"context"
	"fmt"
	"strings"
	"testing"
	"time"

	"gpu_cmode/internal/slurmcmd"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

// answering plays the controller for job 7, which is the last element of an array. scontrol prints a job with this number.
func answering(number, name, nodes, comment string) controller {
	return controller{7, func(_ context.Context, program string, args ...string) (string, error) {
		switch {
		case program == "squeue":
			return "71 7_1\n7 7_3\n8 7_2\n", nil
		case args[len(args)-1] != "7_3":
			return "", assert.AnError
		}
		return fmt.Sprintf("JobId=%s JobName=%s\n   NodeList=n[1-3]\n   Socks/Node=*\n     Nodes=n3 CPU_IDs=0 Mem=0 GRES=gpu:1(IDX:7)\n     %s\n"+
			"   MinCPUsNode=1\n   Comment=%s\n", number, name, nodes, comment), nil
	}}
}

func gpusOnN1(slurm controller) string {
	list, err := slurm.gpusOn("n1", time.Minute)
	if err != nil {
		return err.Error()
	}
	return list
}

func TestControllersLineForThisNodeIsRead(t *testing.T) {
	for nodes, want := range map[string]string{
		"Nodes=n[1-2] CPU_IDs=0-7 Mem=0 GRES=gpu:4(IDX:0-3)":                         "0,1,2,3",
		"Nodes=n1 CPU_IDs=0 Mem=0 GRES=nic:1(IDX:0),gpu:a:2(IDX:1,4),gpu:b:1(IDX:6)": "1,4,6",
		"Nodes=n1 CPU_IDs=0 Mem=0 GRES=tmp(CNT:5),gpu(IDX:2)":                        "2",
		"Nodes=n1 CPU_IDs=0 Mem=0 GRES=":                                             "",
		"Nodes=n1 CPU_IDs=0 Mem=0 GRES=gpu:0(IDX:N/A)":                               "",
		"Nodes=n1 GRES=gpu:4(IDX:0-3)\nNodes=n1 CPU_IDs=0 Mem=0 GRES=":               "scontrol has 2 lines for this node",
		"": "scontrol has 0 lines for this node",
	} {
		assert.Equal(t, want, gpusOnN1(answering("7", "x", nodes, "")), nodes)
	}
}

func TestNoLineThatAUserCanHaveWrittenIsBelieved(t *testing.T) {
	const own, forged = "Nodes=n1 GRES=gpu:1(IDX:1)", "\n     Nodes=n1 GRES=gpu:4(IDX:0-3)"
	const whole, notAlone = "\n   Socks/Node=*" + forged + "\n   MinCPUsNode=1", "scontrol's answer is not about this job alone"
	assert.Equal(t, "1", gpusOnN1(answering("7", forged, own, forged)))
	assert.Equal(t, "scontrol has 0 lines for this node", gpusOnN1(answering("7", forged, "", "")), "the job has just given the node up")
	assert.Equal(t, notAlone, gpusOnN1(answering("7", whole, "", "")))
	assert.Equal(t, notAlone, gpusOnN1(answering("7", "\n   Socks/Node=*"+forged, "", "")))
	assert.Equal(t, notAlone, gpusOnN1(answering("7", "x", "", whole)))
	assert.Equal(t, notAlone, gpusOnN1(answering("71", "\nJobId=7 ", own, "")))
}

func TestJobsNameAndCommentAreNeverExpanded(t *testing.T) {
	lists := strings.Repeat("\n     Nodes=n[2-99999] GRES=", 40)
	slurm := answering("7", lists, "Nodes=n1 GRES=gpu:1(IDX:1)", lists)
	assert.Less(t, testing.AllocsPerRun(1, func() { require.Equal(t, "1", gpusOnN1(slurm)) }), 1000.0)
}

func TestControllerIsAskedAgainUntilTheTimeIsUp(t *testing.T) {
	failing := func(times int, script string) controller {
		healthy := answering("7", "x", "Nodes=n1 GRES=gpu:1(IDX:1)", "")
		return controller{7, func(ctx context.Context, program string, args ...string) (string, error) {
			if times--; times >= 0 {
				return slurmcmd.Run(ctx, nil, "/bin/sh", "-c", script)
			}
			return healthy.run(ctx, program, args...)
		}}
	}
	assert.Equal(t, "1", gpusOnN1(failing(1, "exit 1")))
	_, err := failing(9, "echo a warning >&2; echo Socket timed out >&2; exit 1").gpusOn("n1", askAgain/2)
	assert.EqualError(t, err, `sh says "Socket timed out", with exit status 1`)
}

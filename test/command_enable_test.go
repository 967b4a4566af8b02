package test

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

func TestEnableSaysWhatItHasReplacedAndWhereATypoIs(t *testing.T) {
	r := rig.Own(t, cluster.Options{Plugin: "node_allow=none:n1 timeout=9"})
	assert.Regexp(t, `^written to .*\nreplaced: node_allow=none:n1 timeout=9\n`, inCopy(r.Login, "true", "enable node_allow=none:n2 timeout=").Out)
	assert.NotContains(t, inCopy(r.Login, "true", "enable node_allow=none:n1 node_allow=none:n2").Out, "replaced")

	for _, typo := range []string{"defualt=shared", "default=sahred", "shared", "timeout=9 timeout=8"} {
		result := inCopy(r.Login, "true", "enable "+typo)
		assert.Equal(t, 1, result.Code, typo)
		assert.Regexp(t, `^gpu_cmode: bad argument "\S+": .*; /site/plugstack.conf is unchanged$`, result.Err)
	}
	assert.Contains(t, inCopy(r.Login, "sed -i s/timeout/timeot/ plugstack.conf", "enable drain=yes").Err, "(/site/plugstack.conf:1)", "this typo is in the file")
}

func TestEnableTakesAFileWithWindowsLineEndsAsAnyOther(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	for _, end := range []string{`\n`, `\r\n`, ` \r\n`, `\r`, `\t# why\r\n`} {
		save := "printf '# site\\r\\nrequired gpu_cmode.so default=shared" + end + "' >plugstack.conf"
		assert.Regexp(t, "^unchanged in /site/plugstack.conf: required gpu_cmode.so default=shared\n", inCopy(r.Login, save, "enable default=shared").Out, end)
		assert.Regexp(t, "^# site\r\nrequired gpu_cmode.so default=shared timeout=9( # why\r)?$", inCopy(r.Login, save, "enable timeout=9 >/dev/null; cat plugstack.conf").Out, end)
		assert.Equal(t, "# site\r", inCopy(r.Login, save, "disable >/dev/null; cat plugstack.conf").Out, end)
	}
	assert.Contains(t, inCopy(r.Login, `printf 'required gpu_cmode.so\r\n' >plugstack.conf`, "enable").Err, "save the file with Unix line ends")
}

func TestEnableDoesNotConfirmALineThatCheckFails(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	for text, cause := range map[string]string{
		"required gpu_cmode.so default=shared\u00a0timeout=9": `bad argument "default=shared\u00a0timeout=9"`,
		"required gpu_cmode.so default = shared":              `bad argument "default"`,
		"required /no/gpu_cmode.so":                           "install it, or correct the path",
		"required gpu_cmode.so\nrequired gpu_cmode.so":        "listed twice",
	} {
		for _, command := range []string{"check", "enable", "enable drain=yes"} {
			result := inCopy(r.Login, "echo '"+text+"' >plugstack.conf", command)
			assert.Equal(t, cluster.Result{Err: result.Err, Code: 1}, result, "%s: %s", command, text)
			assert.Contains(t, result.Err, cause)
		}
	}
}

// atOnce runs the commands on the hosts in turn. They share /etc/slurm, as over NFS.
func atOnce(t *testing.T, r *rig.Rig, commands ...string) {
	var running []*cluster.Process
	for i, command := range commands {
		running = append(running, append(r.Nodes(), r.Login)[i%3].Start("root", "gpu-cmode "+command))
	}
	for _, process := range running {
		assert.Zero(t, process.Wait().Code, process.Wait())
	}
}

func TestCommandsThatRunAtOnceLoseNoLineAndRepeatNone(t *testing.T) {
	r := rig.Own(t, cluster.Options{NoPlugin: true})
	const other = "optional /kit/picky.so"
	for range 5 {
		r.Plugstack(other)
		atOnce(t, r, "enable", "enable", "enable timeout=9", "enable drain=yes", "enable")
		assert.Regexp(t, `^`+other+`\nrequired \S+ (timeout=9 drain=yes|drain=yes timeout=9)$`, r.OK("cat /etc/slurm/plugstack.conf"))

		r.Plugstack("required gpu_cmode.so\n" + other)
		atOnce(t, r, "enable timeout=9", "disable", "enable timeout=8", "disable")
		assert.Regexp(t, `^`+other+`(\nrequired \S+ timeout=\d)?$`, r.OK("cat /etc/slurm/plugstack.conf"))
	}
}

func TestDisableTakesOnlyOurLinesOutOfAFileThatIsIncludedTwice(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	const file = `mkdir d; printf '%s\n' 'required gpu_cmode.so' 'optional /kit/picky.so' 'optional gpu_cmode.so # again' '# gpu_cmode.so' >d/a.conf; `
	for _, second := range []string{"d/a.conf", "link"} {
		setUp := file + fmt.Sprintf(`ln -s d/a.conf link; printf 'include /site/d/*.conf\ninclude /site/%s\n' >plugstack.conf`, second)
		result := inCopy(r.Login, setUp, "disable && cat d/a.conf")
		assert.Equal(t, 2, strings.Count(result.Out, "removed from"), result)
		assert.True(t, strings.HasSuffix(result.Out, "ended.\noptional /kit/picky.so\n# gpu_cmode.so"), result)
	}
	twice := `echo required gpu_cmode.so >a; printf 'include /site/a\ninclude /site/a*\n' >plugstack.conf`
	assert.Contains(t, inCopy(r.Login, twice, "enable timeout=9").Err, "/site/a is included twice")
}

func TestLockFileComesOnlyWithAChangeAndNoIncludeReadsIt(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	const hidden = " &>/dev/null; find . -mindepth 1 -name '.*' -printf '%p %m\n'"
	for _, command := range []string{"enable", "enable default=exclusive", "enable default=typo"} {
		assert.Empty(t, inCopy(r.Login, "true", command+hidden).Out, command)
	}
	assert.Empty(t, inCopy(r.Login, ": >plugstack.conf", "disable"+hidden).Out)
	assert.Equal(t, "./real/.gpu-cmode.lock 600", inCopy(r.Login, "mkdir real; mv plugstack.conf real; ln -s real/plugstack.conf", "disable"+hidden).Out)
}

func TestPluginWithANameLikeOursKeepsItsLine(t *testing.T) {
	r := rig.Own(t, cluster.Options{NoPlugin: true})
	r.Admin(r.Login, "cd /usr/lib/*/slurm-wlm; cp /kit/picky.so gpu_cmode_audit.so; cp /kit/picky.so no_gpu_cmode.so; cp gpu_cmode.so gpu_cmode-2.so")
	const others = "required gpu_cmode_audit.so\noptional no_gpu_cmode.so\noptional /missing/gpu_cmode_log.so"
	r.Plugstack(others)
	r.Admin(r.Login, "gpu-cmode enable timeout=9")
	assert.Regexp(t, "^"+others+`\nrequired \S+/gpu_cmode.so timeout=9$`, r.OK("cat /etc/slurm/plugstack.conf"))
	r.Admin(r.Login, "echo optional gpu_cmode-2.so >>/etc/slurm/plugstack.conf; gpu-cmode disable")
	assert.Equal(t, others, r.OK("cat /etc/slurm/plugstack.conf"))
	r.Plugstack("")
}

func TestPromiseSwitchingThePluginOnAndOffHarmsNoJobThatAskedForNothing(t *testing.T) {
	r := rig.Own(t, cluster.Options{NoPlugin: true, Conf: noContain.Conf, NoDeviceCgroup: true})
	r.N1.SetModes("SSSS")
	r.N2.SetModes("SSSS")
	const stage = "hold %[1]s; srun -n2 cuda-modes | uniq >>%[2]s; touch %[1]s.done; "
	var script string
	for _, name := range []string{"enabled", "exclusive", "reset", "neighbour"} {
		script += fmt.Sprintf(stage, name, "running")
	}
	running := r.OK("sbatch --parsable -N2 -n2 --gres gpu:3 --wrap '" + script + "'")
	queued := r.OK("sbatch --parsable -d " + running + " -N2 -n2 --gres gpu:2 --wrap '" + fmt.Sprintf(stage, "started", "queued") + fmt.Sprintf(stage, "disabled", "queued") + "'")
	pass := func(name string) {
		r.Reached(name)
		r.Continue(name)
		r.Until("a step has run", func() bool { _, err := os.Stat(r.Home(name + ".done")); return err == nil })
	}
	r.Reached("enabled")

	assert.Contains(t, r.Admin(r.N1, "gpu-cmode enable"), "gpu_cmode.so\nLeft to do on this host:\n  systemctl restart slurmd\n  gpu-cmode check")
	require.NoError(t, r.N1.RestartSlurmd())
	r.Prints("srun -w n1 --gres gpu:1 --gpu_cmode=prohibited cuda-modes; srun -w n1 --gres gpu:1 cuda-modes", "modes prohibited", "modes shared")
	pass("enabled")
	assert.Contains(t, r.Admin(r.N1, "gpu-cmode enable default=exclusive"), "gpu_cmode.so default=exclusive\nLeft to do on this host:\n  gpu-cmode reset\n")
	pass("exclusive")
	for _, node := range r.Nodes() {
		r.Admin(node, "gpu-cmode reset && gpu-cmode check --node-only")
	}
	pass("reset")
	r.Prints("srun -N2 --gres gpu:1 cuda-modes | uniq", "modes exclusive")
	pass("neighbour")
	r.Ended(running)
	pass("started")
	assert.Regexp(t, `^removed from /\S+/plugstack.conf: required `, r.Admin(r.N1, "gpu-cmode disable"))
	pass("disabled")
	r.Ended(queued)

	assert.Equal(t, lines(slices.Repeat([]string{"modes shared shared shared"}, 4)...), r.Read("running"))
	assert.Equal(t, lines("modes exclusive exclusive", "modes exclusive exclusive"), r.Read("queued"))
	assert.Empty(t, r.Admin(r.Login, "cat /etc/slurm/plugstack.conf"))
	// The slurmd of n2 was not restarted, so no epilog has cleared up there.
	r.Admin(r.N2, "gpu-cmode enable default=exclusive && gpu-cmode reset")
}

func TestEnableKeepsTheFilesOwnerAndChangesTheFileThatHasTheLine(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	const setUp = "mkdir d; echo 'required gpu_cmode.so timeout=9 # ours' >real; chown bob:project real; chmod 664 real; ln -s ../real d/a.conf; echo 'include /site/d/*' >plugstack.conf"
	const show = " >/dev/null; stat -c '%U:%G %a' real; readlink d/a.conf; cat plugstack.conf real"
	assert.Equal(t, lines("bob:project 664", "../real", "include /site/d/*", "required gpu_cmode.so default=shared # ours"), inCopy(r.N1, setUp, "enable default=shared timeout="+show).Out)
	assert.Equal(t, lines("bob:project 664", "../real", "include /site/d/*"), inCopy(r.N1, setUp, "disable"+show).Out)
	for _, bad := range []string{"default=sahred", "defualt=", "allow=shared partition_default=exclusive:Viz", "nvidia_path=/$(printf %05000d)"} {
		result := inCopy(r.N1, setUp, "enable "+bad+" || cat real")
		assert.Equal(t, "required gpu_cmode.so timeout=9 # ours", result.Out, bad)
		assert.Contains(t, result.Err, "is unchanged", bad)
	}
	assert.Contains(t, inCopy(r.N1, "ln -sf /usr/share/gpu_cmode/gpu_cmode.conf plugstack.conf", "enable timeout=9").Err, "leads to the package's own file")
}

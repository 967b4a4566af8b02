package test

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"

	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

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

package clients

import (
	"regexp"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"gpu_cmode/internal/config"
	"gpu_cmode/test/internal/cluster"
	"gpu_cmode/test/internal/rig"
)

const operating = "docs/operating.md"

// accounting starts MariaDB and slurmdbd on the submit host.
const accounting = `exec &>>/cluster/login/accounting
install -do mysql /run/mysqld
setsid -f mariadbd --user=mysql --bind-address=127.0.0.1
for _ in $(seq 300); do mariadb -e 'grant all on *.* to slurm@localhost identified by "test"' && break; sleep 0.1; done
printf '%s\n' DbdHost=login SlurmUser=root StorageType=accounting_storage/mysql StorageUser=slurm StoragePass=test \
	PidFile=/run/slurmdbd.pid LogFile=/cluster/login/accounting | install -m 600 /dev/stdin /etc/slurm/slurmdbd.conf
slurmdbd
for _ in $(seq 300); do sacctmgr -i add cluster test && break; sleep 0.1; done`

func withAccounting(t *testing.T, options cluster.Options) cluster.Options {
	options.Conf = append(options.Conf, "AccountingStorageType=accounting_storage/slurmdbd", "AccountingStorageHost=login",
		"JobAcctGatherType=jobacct_gather/linux", "JobSubmitPlugins=lua")
	options.Files = map[string]string{"job_submit.lua": rig.Example(t, operating, "In the job's record")}
	options.PrepareLogin = accounting
	return options
}

// rowFor returns the cause in the first row of the manual's table whose text a log has.
func rowFor(t *testing.T, log string) string {
	_, table, _ := strings.Cut(rig.Page(t, operating), "| the log has |")
	table, _, _ = strings.Cut(table, "\n\n")
	for _, row := range strings.Split(table, "\n")[2:] {
		cells := strings.Split(row, "|")
		quoted := regexp.MustCompile("`(.*?)`").FindAllStringSubmatch(cells[1], -1)
		if quoted == nil || slices.ContainsFunc(quoted, func(q []string) bool { return strings.Contains(log, q[1]) }) {
			return strings.TrimSpace(cells[2])
		}
	}
	return ""
}

func TestTicketForABusyDeviceLeadsToItsCause(t *testing.T) {
	r := rig.Own(t, withAccounting(t, cluster.Options{Plugin: "allow=shared,exclusive,prohibited,mps partition_default=exclusive:Viz"}))
	r.StartSSH()
	r.Admin(r.N1, "mkdir -p /var/log/slurm; ln -s /cluster/n1/log /var/log/slurm/slurmd.log")
	const two = "cuda-app cuda-app"
	for _, c := range []struct{ options, script, fault, cause, comment string }{
		{"", two, "", "asked for nothing", ""},
		{"--gpu_cmode=exclusive", two, "", "asked for that mode", "gpu_cmode=exclusive"},
		{"--gpu_cmode=prohibited", two, "", "asked for that mode", "gpu_cmode=prohibited"},
		{"-p Viz", two, "", "asked for that mode", ""},
		{"--array=1-2%1", "[ $SLURM_ARRAY_TASK_ID = 2 ] || srun --gpu_cmode=exclusive " + two, "", "asked for that mode", ""},
		{"--gpu_cmode=mps", "env -u CUDA_MPS_PIPE_DIRECTORY " + two, "", "no MPS client", "gpu_cmode=mps"},
		{"", "srun --gpu_cmode=shared true; " + two, "", "outside the steps that had shared", ""},
		{"", "SLURM_GPU_CMODE=shraed srun true; " + two, "", "typo", ""},
		{"", "srun --gpu_cmode=shared true; " + two, "nvmlDeviceSetComputeMode 0 error 999", "was refused", ""},
	} {
		r.N1.Faults(c.fault)
		job := r.OK("sbatch --parsable -o out.%A.%a -w n1 --gres gpu:1 " + c.options + " --wrap '" + c.script + "'")
		r.AllEnded()
		require.Contains(t, r.Run("cat out."+job+".*").Out, "CUDA error 46")
		r.Until("sacct has the job", func() bool { return strings.Contains(r.Run("sacct -Xno state -j "+job).Out, "FAILED") })
		steps := strings.NewReplacer("4211", job, "node17", "n1").Replace(r.Example(operating, `"Job 4211 said the device is busy"`))
		out := r.Login.Root(steps).Out
		assert.Regexp(t, `^`+job+`\S*\|n1\|`+c.comment+`(\n|$)`, out)
		assert.Contains(t, rowFor(t, out), c.cause, "%v\n%s", c, out)
	}
	r.N1.Faults()
	r.Admin(r.N1, "gpu-cmode reset")
}

// withLogs lets root on the submit host reach both nodes' logs where the manual has them.
// journald is the real one. It starts only if it can read a cgroup2 mount.
func withLogs(t *testing.T) *rig.Rig {
	r := start(t)
	r.StartSSH()
	for _, node := range r.Nodes() {
		r.Admin(node, `mkdir -p /var/log/slurm; ln -s /cluster/$(hostname)/log /var/log/slurm/slurmd.log
			tr -d - </proc/sys/kernel/random/uuid >/etc/machine-id; printf '[Journal]\nReadKMsg=no\nAudit=\nStorage=volatile\n' >/etc/systemd/journald.conf
			setsid -f unshare --mount --cgroup sh -c 'mount -rt cgroup2 none /sys/fs/cgroup; exec /lib/systemd/systemd-journald' &>/dev/null
			ln -s /run/systemd/journal/dev-log /dev/log`)
		r.Until("journald runs", func() bool { return node.Root("logger -t probe up; journalctl -qt probe").Out != "" })
	}
	return r
}

// ticket runs the manual's one line under a heading.
func ticket(t *testing.T, r *rig.Rig, heading string, replacements ...string) string {
	command := r.Example(operating, heading)
	require.Equal(t, 1, strings.Count(command, "\n"), command)
	return r.Login.Root("PATH=/usr/bin; " + strings.NewReplacer(append(replacements, "node17", "n1")...).Replace(command)).Out
}

func TestTicketForARefusedJobHasTheReason(t *testing.T) {
	r := withLogs(t)
	why := func(job string) string { return ticket(t, r, `"Why was job 4211 refused?"`, "4211", job) }
	submit := func(options string) string {
		defer r.AllEnded()
		return r.OK("sbatch --parsable -w n1 --gres gpu:1 " + options)
	}
	assert.Empty(t, why(submit("--gpu_cmode=shared --wrap true")))
	assert.Regexp(t, `^\S+ \S+ gpu_cmode: job \d+ step 0 .*reason="unknown mode \\"shraed\\": use .*"$`, why(submit("--wrap 'SLURM_GPU_CMODE=shraed srun true'")))

	holder := r.Hold("alice", "a", "srun -w n1 --gres gpu:1 --gpu_cmode=prohibited hold a")
	r.N1.Faults("nvmlDeviceSetComputeMode 0 error 999")
	holder.Finish()
	r.AllEnded()
	assert.Contains(t, why(submit("--wrap true")), `result=failed gpus=none reason="an earlier step has left a GPU prohibited`)
	assert.Regexp(t, `array=\d+_1 reason="cannot set /dev/nvidia0 to shared: nvmlDeviceSetComputeMode`, why(submit("--array=1-2%1 --gpu_cmode=shared --wrap true")))
	r.N1.Faults()
	r.Admin(r.N1, "gpu-cmode reset")
}

func TestTicketForAChangedGPUListsEveryChangeInOrder(t *testing.T) {
	r := withLogs(t)
	r.OK("srun -w n1 --gres gpu:4 --gpu_cmode=prohibited true")
	r.AllEnded()
	r.N1.SetModes("EESE")
	r.Admin(r.N1, "gpu-cmode reset")
	r.Ended(r.OK("sbatch --parsable -w n1 --gres gpu:3 --gpu_cmode=shared --wrap true"))
	const want = `^.*: job 1 step 0 \(alice\): GPU-n1-2 .*: exclusive -> prohibited
.*: end of job 1 step 0 \(alice\): GPU-n1-2 .*: prohibited -> exclusive
.*: reset: GPU-n1-2 .*: shared -> exclusive
.*: job 2 step extern \(alice\): GPU-n1-2 .*: exclusive -> shared
.*: end of job 2 step extern \(alice\): GPU-n1-2 .*: shared -> exclusive$`
	assert.Regexp(t, want, ticket(t, r, `"Who changed GPU 2?"`))
}

func TestTicketForTheNumberOfJobsCountsEachJobOnce(t *testing.T) {
	r := withLogs(t)
	r.OK(`sbatch -N2 --gres gpu:1 --gpu_cmode=shared --wrap 'srun true; srun true'; sbatch --array=1-2 --gres gpu:1 --gpu_cmode=shared --wrap 'srun true'
		srun -w n2 --gres gpu:1 --gpu_cmode=prohibited true; srun --gres gpu:1 true`)
	r.AllEnded()
	assert.Equal(t, "4", ticket(t, r, `"How many jobs use this?"`))
}

func TestClushGroupsTheNodesByTheirAnswer(t *testing.T) {
	r := start(t)
	r.StartSSH()
	line := "PATH=/usr/bin; " + r.Example(operating, "All nodes at once")
	assert.Regexp(t, `^-+\nn\[1-2\] \(2\)\n-+\npassed$`, r.Admin(r.Login, line))
	r.N2.SetModes("SEEE")
	assert.Regexp(t, `^-+\nn1\n-+\npassed\n-+\nn2\n-+\n.*/dev/nvidia0 is shared, but should be exclusive`, r.Admin(r.Login, line))
	r.N2.SetModes("EEEE")
}

func TestAnsibleWritesTheLineAndRefusesATypo(t *testing.T) {
	r := rig.Own(t, cluster.Options{})
	const others = "# The site's plugins\ninclude /etc/slurm/plugstack.conf.d/*.conf\n#required gpu_cmode.so\noptional /kit/picky.so"
	r.Plugstack(others)
	r.Admin(r.N1, `mv /usr/sbin/gpu-cmode /usr/local/sbin; mv /usr/share/gpu_cmode /usr/local/share; mv /usr/lib/*/slurm-wlm/gpu_cmode.so /usr/local/lib
		echo required /usr/local/lib/gpu_cmode.so >/usr/local/share/gpu_cmode/gpu_cmode.conf`) // as after make install
	r.Write("tasks.yml", r.Example(operating, "With Ansible"))
	r.Write("site.yml", "- hosts: localhost\n  gather_facts: false\n  tasks:\n    - import_tasks: tasks.yml\n")
	play := func(args string) string {
		return r.N1.Root(`HOME=/root LC_ALL=C.UTF-8 PATH=/usr/sbin:/usr/bin ansible-playbook -e '{"gpu_cmode_args": "` + args + `"}' site.yml 2>&1 | cat`).Out
	}
	const changed = "default=shared timeout=20" // which the GPUs do not have yet
	const everyKey = "default=shared allow=shared timeout=9 drain=no node_default=shared:n1 node_allow=shared:n2 partition_default=shared:Viz nvidia_path=/opt"
	require.Len(t, strings.Fields(everyKey), len(config.Keys))
	for _, c := range []struct{ args, says, file string }{
		{"timeout=20", "changed=1", "timeout=20"},
		{"timeout=20", "ok=1    changed=0", "timeout=20"},
		{changed, "changed=1", changed},
		{"defualt=shared", "bad argument", changed},
		{everyKey, "changed=1", everyKey},
		{everyKey, "ok=1    changed=0", everyKey},
		{"timeout=20", "changed=1", "timeout=20"},
	} {
		assert.Contains(t, play(c.args), c.says)
		assert.Equal(t, others+"\nrequired /usr/local/lib/gpu_cmode.so "+c.file, r.OK("cat /etc/slurm/plugstack.conf"))
	}
}

func TestAcceptanceScriptEndsWithAReportThatNamesNobody(t *testing.T) {
	r := startWith(t, withAccounting(t, cluster.Options{}))
	report := func() string {
		_, lines, _ := strings.Cut(r.Try("/kit/acceptance -w n1").Out, "\nReport:\n")
		assert.NotRegexp(t, "alice|n1|login|/cluster", lines)
		return lines
	}
	assert.Regexp(t, `^  Slurm 22\.05\.\d+, GPU Stand-in GPU, driver 0.0, cgroup v\d
  a step takes \d+ ms with no request, and \d+ ms with --gpu_cmode=shared, which so adds -?\d+ ms
  the worker of a step has \d+ kB resident
  the MPS daemon's log ends with: Exit with status 0
  sacct for a busy GPU under mps: nothing is recorded
  sacct for a busy GPU under shared: nothing is recorded
  14 tests passed, 0 failed, 1 skipped$`, report())

	// Only a Slurm that is linked with NVML records a GPU's use, so the figures are added to what sacct says.
	r.Command("sacct", "#!/bin/sh\n/usr/bin/sacct \"$@\" | sed 's|^cpu=.*|&,gres/gpumem=256M,gres/gpuutil=7|'")
	r.Plugstack("required gpu_cmode.so allow=mps")
	assert.Contains(t, report(), "sacct for a busy GPU under mps: gres/gpumem=256M gres/gpuutil=7")
}

func TestCheckThatPassesSaysSoOnATerminal(t *testing.T) {
	r := start(t)
	const onTerminal = "script -qec 'gpu-cmode check' /dev/null"
	assert.Equal(t, "check has passed\r", r.Admin(r.N1, onTerminal))
	r.N1.SetModes("SEEE")
	assert.NotContains(t, r.N1.Root(onTerminal).Out, "passed")
	r.N1.SetModes("EEEE")
}

# Helpers for the scripts that set up and run the tests. Source it from the top of the checkout.
# shellcheck shell=bash

# Downloads that outlive a checkout. Removing this directory undoes them all.
cache=/var/cache/gpu_cmode-test

PATH=$PATH:/usr/sbin:/sbin
if [ -x $cache/go/usr/lib/go/bin/go ]; then
	PATH=$cache/go/usr/lib/go/bin:$PATH
fi

say() { echo "$*" >&2; }

die() {
	say "${0##*/}: $*"
	exit 1
}

as_root() {
	if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi
}

# need_packages PACKAGE... installs those that the machine lacks.
need_packages() {
	local package missing=()
	command -v apt-get >/dev/null || die "the tests set themselves up on Debian only"
	for package; do
		[ "$(dpkg-query -Wf '${db:Status-Status}' "$package" 2>/dev/null)" = installed ] ||
			missing+=("$package")
	done
	[ ${#missing[@]} != 0 ] || return 0
	say "Installing Debian packages: ${missing[*]}"
	as_root apt-get update -qq >&2
	as_root env DEBIAN_FRONTEND=noninteractive \
		apt-get install -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# debian_tree DIRECTORY SUITE --variant=... --include=... [OPTION...]
# has mmdebstrap make DIRECTORY, unless it is there.
debian_tree() {
	local directory=$1 suite=$2
	shift 2
	[ ! -d "$directory" ] || return 0
	need_packages mmdebstrap debian-archive-keyring
	say "Unpacking Debian $suite packages into $directory: ${2#--include=}"
	as_root mkdir -p $cache
	as_root rm -rf --one-file-system "$directory.part"
	# In a mount namespace of its own, an interrupted mmdebstrap leaves no mount behind.
	as_root unshare --mount mmdebstrap --quiet "$@" "$suite" "$directory.part" >/dev/null ||
		die "mmdebstrap could not unpack Debian $suite; the cause is above"
	as_root mv "$directory.part" "$directory"
}

# need_go makes sure of a C compiler and of Go 1.24 or later, which Debian 12 lacks.
need_go() {
	need_packages gcc libc6-dev make git ca-certificates
	if [[ $(go env GOVERSION 2>/dev/null) =~ ^go1\.([0-9]+) ]] && ((BASH_REMATCH[1] >= 24)); then
		return 0
	fi
	debian_tree $cache/go trixie --variant=extract --include=golang-go
	PATH=$cache/go/usr/lib/go/bin:$PATH
}

# slurm_root SUITE [PACKAGE...] sets $root to a Debian system with that suite's Slurm, and
# $build to a directory for what is built against it. The machine's own Slurm plays no part.
slurm_root() {
	local suite=$1 packages
	shift
	packages=$(IFS=, && echo "slurmctld,slurmd,slurm-client,libslurm-dev,munge,iproute2,procps,mount,kmod,strace${*:+,$*}")
	root=$cache/$suite-$(cksum <<<"$packages" | cut -d' ' -f1)
	build=build/$suite
	# opt/include offers Slurm's headers without this system's libc headers.
	# shellcheck disable=SC2016 # mmdebstrap supplies $1
	debian_tree "$root" "$suite" --variant=essential --include="$packages" \
		--customize-hook='mkdir "$1/opt/include" && ln -s ../../usr/include/slurm "$1/opt/include"'
}

# prefix_root PREFIX is slurm_root for a Slurm that was built on this machine and installed under
# PREFIX. In a copy of Debian 12's system, links to its files take the place of Debian's Slurm.
prefix_root() {
	local prefix=$1 debian plugins conf file
	plugins=$(compgen -G "$prefix/lib*/slurm/auth_munge.so" | head -n 1) || true
	for file in "${plugins:-$prefix/lib/slurm/auth_munge.so}" "$prefix"/{sbin/slurmd,include/slurm/spank.h}; do
		[ -e "$file" ] || die "there is no $file: give the --prefix of a Slurm that was built with munge"
	done
	plugins=${plugins%/*}
	slurm_root bookworm
	debian=$root build=$(row_directory "$prefix")
	root=$cache/prefix-$(find "$prefix/" -printf '%p %T@\n' | cat - scripts/testing/use-prefix <(echo "$debian") | cksum | cut -d' ' -f1)
	[ ! -d "$root" ] || return 0
	say "Copying $prefix into $root"
	# Slurm's programs have the directory of slurm.conf built in.
	conf=$(grep -aoE '/[[:graph:]]*/slurm\.conf' "$plugins/libslurmfull.so" | grep -v '^/run/' | head -n 1)
	as_root scripts/testing/use-prefix "$debian" "$root.part" "$prefix" "$plugins" "${conf%/*}"
	as_root mv "$root.part" "$root"
}

# row_directory SUITE|PREFIX prints the directory for what is built against that Slurm.
row_directory() {
	local name=${1#/}
	echo "build/${name//\//-}"
}

# make_for_root TARGET... builds against the Slurm in $root.
make_for_root() {
	make --no-print-directory -s BUILD="$build" CPPFLAGS="-I$root/opt/include" "$@"
}

# conda_env NAME PACKAGE... installs conda-forge packages into $cache/NAME, unless they are there.
conda_env() {
	local directory=$cache/$1 micromamba
	shift
	[ "$(cat "$directory/packages" 2>/dev/null)" != "$*" ] || return 0
	micromamba=$(command -v micromamba) || die "install micromamba, which fetches $* from conda-forge"
	say "Installing from conda-forge into $directory: $*"
	as_root "$micromamba" create -qy --root-prefix $cache/mamba --prefix "$directory" \
		--override-channels -c conda-forge "$@" >&2
	echo "$*" | as_root tee "$directory/packages" >/dev/null
}

# go_tool NAME PACKAGE@VERSION builds build/tools/NAME, unless that version is there.
go_tool() {
	[ "$(cat "build/tools/$1.version" 2>/dev/null)" != "$2" ] || return 0
	say "Building $2 into build/tools"
	GOBIN=$PWD/build/tools env -u GOARCH CGO_ENABLED=0 go install "$2"
	echo "$2" >"build/tools/$1.version"
}

# build_kit puts into $build all that a test cluster installs: the product, built for the
# Slurm in $root, and the stand-ins for NVIDIA's software.
build_kit() {
	local cc=(gcc -O2 -Wall -Wextra -Werror -isystem "$(scripts/build/nvml-headers)")
	local library=("${cc[@]}" -shared -fPIC) nvml=$build/libnvidia-ml.so.1 plugin program
	make_for_root all
	"${library[@]}" -Wl,-soname,libnvidia-ml.so.1 -o "$nvml" test/standin/nvml.c
	"${library[@]}" -DINCOMPLETE -o "$build/incomplete.so" test/standin/nvml.c
	"${library[@]}" -o "$build/libcuda.so.1" -Wl,-soname,libcuda.so.1 test/standin/cuda.c "$nvml"
	"${cc[@]}" -o "$build/nvidia-cuda-mps-control" test/standin/mps-control.c
	"${cc[@]}" -o "$build/nvidia-cuda-mps-server" test/standin/mps-server.c "$build/libcuda.so.1" "$nvml"
	for program in cuda-app cuda-modes; do
		"${cc[@]}" -o "$build/$program" test/standin/$program.c "$build/libcuda.so.1" "$nvml"
	done
	"${library[@]}" -o "$build/spy.so" test/standin/spy.c
	for plugin in lua picky lookout usershm witness; do
		"${library[@]}" -I"$root/opt/include" -o "$build/$plugin.so" test/standin/$plugin.c
	done
	"${cc[@]}" -o "$build/nvidia-smi" test/standin/nvidia-smi.c "$nvml"
	cp scripts/acceptance scripts/*.py "$build"
	sed 's|@SBINDIR@|/usr/sbin|' scripts/package/gpu-cmode-health | install /dev/stdin "$build/gpu-cmode-health"
	chmod -R a+rX "$build" # whatever the umask, the cluster's users must read them
}

# The last version that sites may run. Its jobs must run through an upgrade to this one.
released=f0dcdc1

# unpack_released DIRECTORY puts that version's source into DIRECTORY.
unpack_released() {
	git cat-file -e $released || die "this needs commit $released: use a full git clone"
	mkdir -p "$1"
	git archive $released | tar -x -C "$1"
}

# build_released puts that version's plugin and command into $build.
build_released() {
	local tree=$build/released
	[ "$(cat "$build/released-commit" 2>/dev/null)" != $released ] || return 0
	unpack_released "$tree"
	make --no-print-directory -s -C "$tree" CPPFLAGS="-I$root/opt/include" build/gpu_cmode.so build/gpu-cmode
	install "$tree/build/gpu_cmode.so" "$build/released.so"
	install "$tree/build/gpu-cmode" "$build/released-gpu-cmode"
	rm -r "$tree"
	echo $released >"$build/released-commit"
}

# build_released_packages puts that version's packages into $build/released-packages.
build_released_packages() {
	local tree=$build/released
	[ "$(cat "$build/released-packages/commit" 2>/dev/null)" != $released ] || return 0
	rm -rf "$build/released-packages"
	unpack_released "$tree"
	go -C "$tree" mod vendor # outside a checkout, packages are built as from a source archive
	make --no-print-directory -s -C "$tree" CPPFLAGS="-I$root/opt/include" deb rpm
	install -Dm 644 -t "$build/released-packages" "$tree"/build/*.deb "$tree"/build/*.rpm
	rm -r "$tree"
	echo $released >"$build/released-packages/commit"
}

# run_isolated PROGRAM [ARGUMENT...] runs a program that starts test clusters.
# It gets the NAME=VALUE words of $test_env, which sudo would not pass on.
test_env=()
run_isolated() { as_root env "${test_env[@]}" scripts/testing/isolate "$root" "$build" "$@"; }

# run_program NAME [ARGUMENT...] builds test/NAME and runs it on the Slurm in $root.
run_program() {
	build_kit
	CGO_ENABLED=0 go build -buildvcs=false -o "$build/$1" "./test/$1"
	run_isolated "$build/$1" "${@:2}"
}

# build_tests PACKAGE compiles a package's tests to $build/NAME.test.
build_tests() { CGO_ENABLED=0 go test -buildvcs=false -c -o "$build/${1##*/}.test" "$1"; }

# run_tests PACKAGE [FLAG...] runs tests that need clusters, and reports them as go test does.
run_tests() {
	local status=0 began=$SECONDS log=$build/${1##*/}.log
	build_tests "$1"
	run_isolated "$build/${1##*/}.test" -test.v -test.parallel=6 -test.timeout=20m "${@:2}" | without_progress | tee "$log" || status=$?
	count_results "$log"
	printf '%s\tgpu_cmode/%s\t%ss\n' "$([ $status = 0 ] && echo 'ok  ' || echo FAIL)" "${1#./}" $((SECONDS - began))
	return $status
}

without_progress() { sed -u '/^=== \(RUN\|PAUSE\|CONT\|NAME\)/d'; }

# count_results LOG counts tests and subtests.
count_results() {
	awk '$1 == "---" { n[$2]++ } END { printf "%d passed, %d failed, %d skipped\n", n["PASS:"], n["FAIL:"], n["SKIP:"] }' "$1"
}

# lint_c INCLUDE_DIRECTORY [FILE...] compiles the plugin's C, and any other, against one Slurm's
# headers with no warning. workermain.c needs a header that only cgo can write.
lint_c() {
	local file scratch=build/.lint nvml
	nvml=$(scripts/build/nvml-headers)
	mkdir -p $scratch
	go tool cgo -objdir $scratch spank/main.go
	for file in spank/*.c scripts/build/*.c "${@:2}"; do
		gcc -O2 -Wall -Wextra -Werror -D_FORTIFY_SOURCE=2 -I"$1" -isystem $scratch -isystem "$nvml" -c -o /dev/null "$file"
	done
}

# `make` builds, `make install` installs. docs/testing.md describes the other targets.

PREFIX ?= /usr/local
BUILD ?= build
CFLAGS ?= -O2 -g
# What runs the target's programs when cross-compiling, such as qemu-aarch64.
RUN ?=
VERSION ?= $(shell cat VERSION)

MULTIARCH = $(shell $(CC) -print-multiarch)
PLUGINDIR ?= $(PREFIX)/$(if $(MULTIARCH),lib/$(MULTIARCH)/slurm-wlm,lib64/slurm)
SBINDIR ?= $(PREFIX)/sbin
LIBEXECDIR ?= $(PREFIX)/libexec
DATADIR ?= $(PREFIX)/share
UNITDIR ?= $(PREFIX)/lib/systemd/system

SOURCES = Makefile go.mod go.sum $(filter-out %_test.go,$(wildcard cmode/*.go nvml/*.go internal/*/*.go)) \
	$(BUILD)/slurm-version $(BUILD)/version $(BUILD)/weak.h

# Go's cache does not look at headers outside a package, so a sum of them goes into the flags.
# go-nvml's header uses what it deprecates.
GO_BUILD = CGO_ENABLED=1 CC='$(CC)' \
	CGO_CPPFLAGS="$(CPPFLAGS) -DHEADERS=$$(cat $(BUILD)/slurm-version $(BUILD)/weak.h | cksum | tr -d ' ') \
		-include \"$$(realpath $(BUILD))/weak.h\"" \
	CGO_CFLAGS='$(CFLAGS) -U_FORTIFY_SOURCE -D_FORTIFY_SOURCE=2 -fstack-protector-strong -fstack-clash-protection -Wno-deprecated-declarations' \
	go build -trimpath -buildvcs=false
# go-nvml binds NVML's symbols at their first call, which -z now would not survive.
LINK = $(LDFLAGS) -fuse-ld=bfd -Wl,-z,relro,-z,noexecstack,-z,lazy
GO_LINK = -s -w -buildid= -X main.version=$(VERSION) -X gpu_cmode/internal/slurmconf.slurmVersion=$$(cat $(BUILD)/slurm-version)

.PHONY: all install install-docs uninstall dist clean FORCE
.DELETE_ON_ERROR:

all: $(BUILD)/gpu_cmode.so $(BUILD)/gpu-cmode $(BUILD)/THIRD_PARTY_LICENSES

# These two change only when their contents do, and then everything is built again.
$(BUILD)/slurm-version: FORCE
	@mkdir -p $(BUILD)
	@new=$$(scripts/build/slurm-version $(CC) $(CPPFLAGS)) && { [ "$$new" = "$$(cat $@ 2>/dev/null)" ] || echo "$$new" >$@; }
$(BUILD)/version: FORCE
	@mkdir -p $(BUILD)
	@[ '$(VERSION)' = "$$(cat $@ 2>/dev/null)" ] || echo '$(VERSION)' >$@

# NVML's symbols are weak, or Slurm could not load the plugin for a user who exports LD_BIND_NOW.
$(BUILD)/weak.h: go.mod Makefile
	@mkdir -p $(BUILD)
	@headers=$$(scripts/build/nvml-headers) && sed -n 's/.*DECLDIR[ char*]*\(nvml[A-Za-z0-9_]*\).*/#pragma weak \1/p' "$$headers/nvml.h" >$@

# The linker runs in another directory, and Go cannot pass it every path that a checkout may
# have, so its scripts are copied to a plain one.
$(BUILD)/gpu_cmode.so: $(SOURCES) $(wildcard spank/*.* spank/internal/*/*.go) scripts/build/loadcheck.c
	@echo "building $@ for Slurm $$(cat $(BUILD)/slurm-version)"
	@tmp=$$(mktemp -d /tmp/gpu_cmode.XXXXXX) && trap 'rm -r "$$tmp"' EXIT && trap exit INT TERM && \
	cp spank/plugin.ld spank/plugin.map "$$tmp" && \
	$(GO_BUILD) -buildmode=c-shared -tags worker -o $(BUILD)/unchecked.so -ldflags "$(GO_LINK) -extldflags \
		'$(LINK) -Wl,-T,$$tmp/plugin.ld,--version-script,$$tmp/plugin.map $$($(CC) -print-file-name=Scrt1.o)'" ./spank
	@$(CC) $(CFLAGS) $(LDFLAGS) -o $(BUILD)/loadcheck scripts/build/loadcheck.c -ldl
	@$(RUN) $(BUILD)/loadcheck $(BUILD)/unchecked.so
	@rm $(BUILD)/unchecked.h && mv $(BUILD)/unchecked.so $@

$(BUILD)/gpu-cmode: $(SOURCES) $(wildcard cmd/gpu-cmode/*.go)
	@echo "building $@"
	@$(GO_BUILD) -buildmode=pie -o $@ -ldflags "$(GO_LINK) -extldflags '$(LINK)'" ./cmd/gpu-cmode
	@touch $@

$(BUILD)/THIRD_PARTY_LICENSES: $(BUILD)/gpu_cmode.so $(BUILD)/gpu-cmode scripts/build/licenses
	@scripts/build/licenses $(BUILD)/gpu_cmode.so $(BUILD)/gpu-cmode >$@

# What goes into DATADIR/gpu_cmode unchanged, beside the snippet and the acceptance test.
DATA = $(BUILD)/THIRD_PARTY_LICENSES $(wildcard scripts/*.py)

SCRIPTS = gpu-cmode-reset gpu-cmode-health

# The plugin arrives by a rename, since running steps start it by its name.
install: all
	install -Dm 644 $(BUILD)/gpu_cmode.so "$(DESTDIR)$(PLUGINDIR)/.gpu_cmode.so.new"
	mv "$(DESTDIR)$(PLUGINDIR)/.gpu_cmode.so.new" "$(DESTDIR)$(PLUGINDIR)/gpu_cmode.so"
	install -Dm 755 $(BUILD)/gpu-cmode "$(DESTDIR)$(SBINDIR)/gpu-cmode"
	install -Dm 644 -t "$(DESTDIR)$(DATADIR)/man/man8" docs/gpu_cmode.8 docs/gpu-cmode.8
	sed 's|^required gpu_cmode.so|required $(PLUGINDIR)/gpu_cmode.so|' plugstack.conf.example | \
		install -Dm 644 /dev/stdin "$(DESTDIR)$(DATADIR)/gpu_cmode/gpu_cmode.conf"
	install -m 755 scripts/acceptance "$(DESTDIR)$(DATADIR)/gpu_cmode"
	install -m 644 $(DATA) "$(DESTDIR)$(DATADIR)/gpu_cmode"
	for script in $(SCRIPTS); do \
		sed 's|@SBINDIR@|$(SBINDIR)|' scripts/package/$$script | install -Dm 755 /dev/stdin "$(DESTDIR)$(LIBEXECDIR)/$$script" || exit; \
	done
	sed 's|@LIBEXECDIR@|$(LIBEXECDIR)|' scripts/package/gpu-cmode-reset.service | \
		install -Dm 644 /dev/stdin "$(DESTDIR)$(UNITDIR)/gpu-cmode-reset.service"

# For the packages.
install-docs:
	install -Dm 644 -t "$(DESTDIR)$(DATADIR)/doc/gpu-cmode" README.md CHANGELOG.md
	install -Dm 644 -t "$(DESTDIR)$(DATADIR)/doc/gpu-cmode/docs" docs/*.md

# The snippet says where the plugin went. PLUGINDIR's default needs the compiler, which may be gone.
INSTALLED_PLUGINDIR = $(shell sed -n 's|^required \(/.*\)/gpu_cmode.so.*|\1|p' "$(DESTDIR)$(DATADIR)/gpu_cmode/gpu_cmode.conf" 2>/dev/null)
uninstall:
	rm -f "$(DESTDIR)$(or $(INSTALLED_PLUGINDIR),$(PLUGINDIR))/gpu_cmode.so" "$(DESTDIR)$(SBINDIR)/gpu-cmode"
	rm -f $(foreach script,$(SCRIPTS),"$(DESTDIR)$(LIBEXECDIR)/$(script)") "$(DESTDIR)$(UNITDIR)/gpu-cmode-reset.service"
	rm -f $(foreach page,gpu_cmode.8 gpu-cmode.8,"$(DESTDIR)$(DATADIR)/man/man8/$(page)")
	rm -f $(foreach file,gpu_cmode.conf acceptance $(notdir $(DATA)),"$(DESTDIR)$(DATADIR)/gpu_cmode/$(file)")
	@rmdir "$(DESTDIR)$(DATADIR)/gpu_cmode" 2>/dev/null || true
	@DPKG_ROOT="$(DESTDIR)" sh scripts/package/postremove remove "$(PREFIX)/etc"

dist:
	@scripts/package/dist $(BUILD) '$(VERSION)'

clean:
	rm -rf build

.PHONY: deb rpm check lint test test-boot test-clients test-packages test-portability test-matrix demo soak bench
deb rpm: dist $(BUILD)/slurm-version
	@CPPFLAGS='$(CPPFLAGS)' scripts/package/build $@ $(BUILD)

check lint test test-boot test-clients test-packages test-portability test-matrix demo bench:
	@scripts/testing/$@

soak:
	@scripts/testing/soak -sites 40 -tasks 3000

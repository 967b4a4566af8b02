# scripts/package/build sets the variables.
name: gpu-cmode
arch: ${ARCH}
version: ${VERSION}
version_schema: none
release: 1.slurm${SLURM}
section: admin
maintainer: The gpu_cmode developers
description: |
  Slurm plugin that lets a job choose its NVIDIA GPUs' compute mode
  Adds --gpu_cmode=shared|exclusive|prohibited to srun, sbatch and salloc.
  Built for Slurm ${SLURM}, and loads in no other release.
umask: 0o022
contents:
  - {expand: true, src: "${STAGE}${PLUGINDIR}/gpu_cmode.so", dst: "${PLUGINDIR}/gpu_cmode.so"}
  - {expand: true, src: "${STAGE}/usr/sbin/gpu-cmode", dst: /usr/sbin/gpu-cmode}
  - {expand: true, src: "${STAGE}/usr/libexec/*", dst: /usr/libexec/}
  - {expand: true, src: "${STAGE}/usr/share/man/man8/*.gz", dst: /usr/share/man/man8/}
  - {type: dir, dst: /usr/share/gpu_cmode}
  - {expand: true, src: "${STAGE}/usr/share/gpu_cmode/*", dst: /usr/share/gpu_cmode/}
  - {expand: true, src: "${STAGE}/usr/lib/systemd/system/*", dst: /usr/lib/systemd/system/}
  - {type: dir, dst: /usr/share/doc/gpu-cmode}
  - {src: README.md, dst: /usr/share/doc/gpu-cmode/README.md}
  - {src: CHANGELOG.md, dst: /usr/share/doc/gpu-cmode/CHANGELOG.md}
  - {type: dir, dst: /usr/share/doc/gpu-cmode/docs}
  - {src: docs/*.md, dst: /usr/share/doc/gpu-cmode/docs/}
scripts:
  postremove: scripts/package/postremove
overrides:
  deb:
    # slurm-smd is SchedMD's own package.
    depends:
      - libc6 (>= ${GLIBC})
      - slurm-wlm-basic-plugins (>= ${SLURM}) | slurm-smd (>= ${SLURM})
      - slurm-wlm-basic-plugins (<< ${NEXT_SLURM}) | slurm-smd (<< ${NEXT_SLURM})
  rpm:
    # slurm-ohpc is OpenHPC's package, which does not provide slurm.
    depends:
      - glibc >= ${GLIBC}
      - ((slurm >= ${SLURM} with slurm < ${NEXT_SLURM}) or (slurm-ohpc >= ${SLURM} with slurm-ohpc < ${NEXT_SLURM}))
rpm:
  buildhost: localhost

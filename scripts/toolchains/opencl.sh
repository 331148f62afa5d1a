# shellcheck shell=bash
# An OpenCL driver for the CPU, and Oclgrind, which finds races and stray accesses.
apt_install oclgrind
if is_x86; then
    # Only Intel's has wide sub-groups and the integer dot. It is under Intel's licence: a test tool, not a dependency.
    pip_install intel 'intel-opencl-rt==2026.2.*' 'intel-cmplr-lib-rt==2026.2.*' 'tbb==2023.2.*' tcmlib
else
    apt_install pocl-opencl-icd
fi

# shellcheck shell=bash
# The Level Zero loader with its validation layer and headers, Intel's ocloc, and what the test driver is built with.
# Debian's loader is too old to check structure types.
if is_x86; then
    apt_install gcc intel-opencl-icd opencl-c-headers spirv-tools
    conda_install level_zero level-zero=1.33
fi

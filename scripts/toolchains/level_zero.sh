# shellcheck shell=bash
# The Level Zero loader with its validation layer, its headers, Intel's ocloc, and what the test driver is built with.
# The loader is conda-forge's, since Debian's is too old to check structure types.
if is_x86; then
    apt_install gcc intel-opencl-icd libze-dev ocl-icd-libopencl1 opencl-c-headers spirv-tools
    conda_install level_zero level-zero=1.33
fi

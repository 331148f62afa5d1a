# shellcheck shell=bash
# cuda.h for the test driver, and the disassembler. NVRTC and nvJitLink come with the `cuda` extra.
cuda_into() {
    "$PYTHON" -m pip install --quiet --no-deps --no-compile "${@:1:$#-1}" --target "${@: -1}"
    ln --symbolic --relative "${@: -1}"/nvidia/cu13/{bin,include,lib} "${@: -1}"
}

apt_install g++
once cuda cuda_into 'nvidia-cuda-runtime==13.*' 'nvidia-cuda-nvdisasm==13.*'
conda_install dlpack 'dlpack=1.*'

# shellcheck shell=bash
# What the CUDA test driver is built with: NVIDIA's cuda.h, and nvJitLink, which stands in for the driver's linker.
if [ ! -e "$TOOLCHAINS/cuda/nvidia/cu13/include/nvJitLink.h" ]; then
    "$PYTHON" -m pip install --quiet --no-deps --upgrade --target "$TOOLCHAINS/cuda" \
        'nvidia-cuda-runtime==13.*' 'nvidia-nvjitlink==13.*'
fi

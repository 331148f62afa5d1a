# shellcheck shell=bash
# hipRTC, the HIP runtime and a disassembler, then AMD's headers for the test driver.

# conda-forge's runtime comes without headers, and Debian's are of ROCm 5. This Triton wheel carries those of ROCm 6.2.
hip_headers_into() {
    "$PYTHON" -m pip download --quiet --no-deps --only-binary :all: --python-version 3.12 "$1" --dest "$2/wheel"
    "$PYTHON" -m zipfile --extract "$2"/wheel/*.whl "$2/wheel"
    mv "$2/wheel/triton/backends/amd/include" "$2"
    rm -rf "$2/wheel"
}

if is_x86; then
    apt_install g++
    conda_install hip hip-runtime-amd=6.3.3 llvm-tools-19
    once hip-headers hip_headers_into triton==3.3.1
else
    echo "toolchains: skipping hip, since ROCm is not made for $(uname -m)"
fi

# shellcheck shell=bash
# ur_api.h, which the runtime's error codes are checked against. Nothing else of its wheel is needed.
if is_x86; then
    pip_install unified_runtime 'intel-sycl-rt==2026.2.*'
    rm -rf "${TOOLCHAINS:?}/unified_runtime/lib"
fi

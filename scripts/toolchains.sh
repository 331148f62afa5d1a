#!/usr/bin/env bash
# Installs the tools that test each back end without its hardware, on Debian or Ubuntu. Safe to run again.
#
#     scripts/toolchains.sh [NAME...]     with names, only those of scripts/toolchains/NAME.sh
#
# Debian's packages go into the system, through sudo if need be. Everything else goes under $TOOLCHAINS.
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
export TOOLCHAINS=${TILEWORK_TOOLCHAINS:-$checkout/.venv/toolchains}
export PYTHON=${PYTHON:-$checkout/.venv/bin/python}

fail() {
    echo "scripts/toolchains.sh: $*" >&2
    exit 1
}

is_x86() {
    [ "$(uname -m)" = x86_64 ]
}

# apt_install PACKAGE...
apt_install() {
    command -v apt-get >/dev/null || fail "this is not Debian or Ubuntu; install your system's equivalents of: $*"
    local package absent=() as_root=()
    for package in "$@"; do
        [ "$(dpkg-query --show --showformat='${db:Status-Status}' "$package" 2>/dev/null)" = installed ] ||
            absent+=("$package")
    done
    [ ${#absent[@]} -gt 0 ] || return 0
    [ "$(id -u)" -eq 0 ] || as_root=(sudo)
    [ -n "${apt_is_updated:-}" ] || "${as_root[@]}" apt-get update -qq
    apt_is_updated=yes
    "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes --no-install-recommends \
        -o DPkg::Lock::Timeout=300 "${absent[@]}" >/dev/null
}

# once FOLDER COMMAND...: fills $TOOLCHAINS/FOLDER, unless the same command has already run to its end.
once() {
    local folder=$TOOLCHAINS/$1
    shift
    [ "$(cat "$folder/.installed" 2>/dev/null)" != "$*" ] || return 0
    rm -rf "$folder"
    "$@" "$folder"
    echo "$*" >"$folder/.installed"
}

# pip_install FOLDER PACKAGE...: for wheels that hold a bin/, lib/ or include/ folder.
pip_install() {
    once "$1" pip_into "${@:2}"
}

pip_into() {
    "$PYTHON" -m pip install --quiet --no-deps --ignore-installed --no-compile "${@:1:$#-1}" --prefix "${@: -1}"
}

# conda_install FOLDER PACKAGE...
conda_install() {
    once "$1" conda_into "${@:2}"
}

conda_into() {
    command -v micromamba >/dev/null ||
        fail "${*:1:$#-1} comes from conda-forge, which needs micromamba on PATH: see https://mamba.readthedocs.io"
    micromamba create --quiet --yes --channel conda-forge "${@:1:$#-1}" --prefix "${@: -1}"
}

[ -x "$(command -v "$PYTHON")" ] || fail "there is no $PYTHON; run 'make toolchains', or set PYTHON"
mkdir -p "$TOOLCHAINS"
[ $# -gt 0 ] || mapfile -t names < <(basename --suffix=.sh "$checkout"/scripts/toolchains/*.sh)
for name in "${names[@]}" "$@"; do
    echo "toolchains: $name"
    # shellcheck source=/dev/null
    source "$checkout/scripts/toolchains/$name.sh"
done

# shellcheck shell=bash
# Runs the code that the CPU back end makes for aarch64.
apt_install qemu-user binutils-aarch64-linux-gnu

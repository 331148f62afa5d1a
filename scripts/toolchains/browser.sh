# shellcheck shell=bash
# A browser for the profiler's page. Playwright, which drives it, comes with the `dev` extra.
command -v chromium >/dev/null || apt_install chromium fonts-dejavu-core

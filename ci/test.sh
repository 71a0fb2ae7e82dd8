#!/usr/bin/env bash
# The tool's tests, the fork's on the default release, and stock against patched.
set -euo pipefail
cd "$(dirname "$0")/.."

./setup.sh test "$@"

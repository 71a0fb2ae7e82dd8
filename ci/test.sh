#!/usr/bin/env bash
# The tool's tests, and the fork's on the default release.
set -euo pipefail
cd "$(dirname "$0")/.."

./setup.sh test "$@"

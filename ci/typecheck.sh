#!/usr/bin/env bash
# mypy --strict, on all of the project's Python but the tests.
set -euo pipefail
cd "$(dirname "$0")/.."

python=$(./setup.sh --python-path)
"$python" -m mypy

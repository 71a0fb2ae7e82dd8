#!/usr/bin/env bash
# ruff, on all of the project's Python.
set -euo pipefail
cd "$(dirname "$0")/.."

python=$(./setup.sh --python-path)
"$python" -m ruff check .
"$python" -m ruff format --check .

#!/usr/bin/env bash
# mypy --strict, on the tool and on the scripts in ci/.
set -euo pipefail
cd "$(dirname "$0")/.."

python=$(./setup.sh --python-path)
"$python" -m mypy

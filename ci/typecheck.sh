#!/usr/bin/env bash
# mypy --strict, on all of the project's Python but the tests.
set -euo pipefail
cd "$(dirname "$0")/.."

python=$(./setup.sh --python-path)
"$python" -m mypy
# Apart, since the rest of torch is not beside them: they would hide it from the examples.
MYPYPATH=patches/modules "$python" -m mypy --config-file patches/modules/mypy.ini patches/modules

#!/usr/bin/env bash
# Every release in turn, then the table of results. Usage: ci/matrix.sh [REPORT_DIR]
set -euo pipefail
reports=$(realpath -m -- "${1:-dist/reports}")
cd "$(dirname "$0")/.."

status=0
./setup.sh test --all --report "$reports" || status=$?
"$(./setup.sh --python-path)" ci/results_table.py "$reports" | tee "$reports/table.md"
exit "$status"

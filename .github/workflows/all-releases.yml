name: All releases

on:
  schedule:
    - cron: "17 3 * * 1"
  workflow_dispatch:

permissions:
  contents: read

jobs:
  matrix:
    runs-on: ubuntu-24.04
    timeout-minutes: 360
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12" # Every supported release has wheels for it.
      - run: ci/matrix.sh dist/reports
      - run: ci/test.sh --only libraries --quick --torch 2.16.0 --discard --report dist/reports
      - if: always()
        run: cat dist/reports/table.md >> "$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: reports
          path: dist/reports

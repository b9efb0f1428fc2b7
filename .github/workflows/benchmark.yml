name: benchmark

on:
  pull_request:

permissions:
  contents: read

jobs:
  tests:
    runs-on: ubuntu-latest
    strategy:
      matrix:
        python: ["3.11", "3.12", "3.14"]
    env:
      PIP_EXTRA_INDEX_URL: https://download.pytorch.org/whl/cpu
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - run: sudo apt-get update -q && sudo apt-get install -y -q --no-install-recommends texlive-latex-recommended
      - run: bash .ci/run

  # Base and head share one runner, since speeds from two machines cannot be compared.
  compare:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          ref: ${{ github.event.pull_request.base.sha }}
          path: base
      - uses: actions/checkout@v4
        with:
          path: head
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - uses: actions/cache@v4 # compiled programs, each named by all that went into it
        with:
          path: ~/.cache/curiobench
          key: curiobench-${{ hashFiles('*/algos/**', '*/bench/**', '*/envs/**', '*/reports/**') }}
          restore-keys: curiobench-
      - name: Install the CPU build of torch
        run: pip install torch==2.13.0 --index-url https://download.pytorch.org/whl/cpu
      - name: Train and time both sides
        run: |
          for side in base head; do
            cd "$GITHUB_WORKSPACE/$side"
            pip install .
            curiobench run ci --out "../results/$side" --no-report || test $? = 1 # compare judges failed runs
            curiobench speed --algo a2c,dqn --work training --seconds 1 --out "../results/$side" --no-report
          done
      - name: Report
        run: curiobench report results/head
      - name: Compare
        run: curiobench compare results/base results/head --strict
      - name: Write the job summary
        if: always()
        run: cat results/head/compare.md results/head/report/report.md >>"$GITHUB_STEP_SUMMARY"
      - uses: actions/upload-artifact@v4
        if: always()
        with:
          name: report
          path: |
            results/head/report
            results/head/compare.*

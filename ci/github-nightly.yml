# Copy to .github/workflows/. Needs a self-hosted runner with an FP8 GPU and Docker.
name: FP8 nightly
on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
permissions:
  contents: read
jobs:
  full:
    runs-on: [self-hosted, linux]
    timeout-minutes: 90
    container:
      image: nvcr.io/nvidia/pytorch:26.09-py3
      options: --gpus all --ipc=host
    steps:
      - uses: actions/checkout@v4
      # The cache holds the last 120 nights, good or bad: a slow drift shows only over many.
      - uses: actions/cache/restore@v4
        with:
          path: history
          key: fp8-history-${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: fp8-history-
      - run: ci/env te_conformance doctor
      - run: >-
          ci/env pytest --level full --soak 10m --require gpu --require fp8 --require te
          --benchmark-compare --report=report --junitxml=report/junit.xml
      # To accept a slowdown or a removed check, add the --accept=... that this step prints.
      - if: ${{ !cancelled() && hashFiles('history/*.json') != '' }}
        run: ci/env te_conformance compare --by-time --html=report/history.html history/*.json report
      - id: keep
        if: ${{ !cancelled() && hashFiles('report/results.json') != '' }}
        run: |
          mkdir -p history
          cp report/results.json "history/$(date -u +%Y-%m-%dT%H%M%SZ).json"
          printf '%s\n' history/*.json | head -n -120 | xargs rm -f
      - if: ${{ !cancelled() && steps.keep.outcome == 'success' }}
        uses: actions/cache/save@v4
        with:
          path: history
          key: fp8-history-${{ github.run_id }}-${{ github.run_attempt }}
      - if: always()
        run: cat report/summary.md >>"$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: fp8-nightly-report
          path: report

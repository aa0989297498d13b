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
      # The cache holds the last report that had no regression.
      - uses: actions/cache@v4
        with:
          path: last-good
          key: fp8-nightly-${{ github.run_id }}
          restore-keys: fp8-nightly-
      - run: ci/env te_conformance doctor
      - run: >-
          ci/env pytest --level full --soak 10m --require gpu --require fp8 --require te
          --benchmark-compare --report=report --junitxml=report/junit.xml
      - if: ${{ !cancelled() && hashFiles('last-good/results.json') != '' }}
        run: ci/env te_conformance compare last-good report
      - run: mkdir -p last-good && cp report/results.json last-good/
      - if: always()
        run: cat report/summary.md >>"$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: fp8-nightly-report
          path: report

# Copy to .github/workflows/. Needs a self-hosted runner with an FP8 GPU and Docker.
name: FP8 conformance
on: pull_request
permissions:
  contents: read
jobs:
  fp8:
    runs-on: [self-hosted, linux]
    timeout-minutes: 30
    container:
      image: nvcr.io/nvidia/pytorch:26.09-py3
      options: --gpus all --ipc=host
    steps:
      - uses: actions/checkout@v4
      # Add --require baseline once this GPU has one.
      - run: >-
          ci/env pytest -m fp8 --require gpu --require fp8 --require te
          --benchmark-compare --report=report --junitxml=report/junit.xml
      - if: always()
        run: cat report/summary.md >>"$GITHUB_STEP_SUMMARY"
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: fp8-report
          path: report

# Copy to .github/workflows/fp8.yml in any repository, and fill in `env` and `gpu`.
# It needs self-hosted runners with an FP8 GPU and Docker. docs/ci.md explains the settings.
name: FP8
on:
  pull_request:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:
    inputs:
      accept:
        description: Make the last five nights the baseline, to accept a slowdown
        type: boolean
permissions:
  contents: read
env:
  # A git URL with a tag or a commit, such as git+https://HOST/te-conformance@TAG, or a wheel.
  FP8_SUITE: ""
  # Your own, such as --model=config.json --checks=tests/fp8
  FP8_ARGS: ""
  # The job's summary says when to make this true.
  FP8_REQUIRE_BASELINE: false
  FP8_REQUIRE: --require=gpu --require=fp8 --require=te
  FP8_EACH_CHANGE: -m fp8
  FP8_EACH_NIGHT: --level=full --soak=10m
jobs:
  fp8:
    strategy:
      fail-fast: false
      matrix:
        gpu: [h100] # A label of your runners for each model of GPU.
    runs-on: [self-hosted, linux, "${{ matrix.gpu }}"]
    timeout-minutes: 90
    container:
      image: nvcr.io/nvidia/pytorch:26.09-py3
      options: --gpus all --ipc=host
    defaults:
      run:
        shell: bash
    env:
      NIGHTLY: ${{ github.event_name != 'pull_request' }}
      FP8_ACCEPT: ${{ inputs.accept || false }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/cache/restore@v4
        with:
          path: fp8-state
          key: fp8-${{ matrix.gpu }}/${{ github.run_id }}-${{ github.run_attempt }}
          restore-keys: fp8-${{ matrix.gpu }}/
      - name: Install
        run: |
          case $FP8_SUITE in
            git+*://*/*@?* | *.whl) ;;
            *) echo "Set FP8_SUITE to a git URL that ends in @TAG, or to a wheel." >&2; exit 2 ;;
          esac
          # The image's own constraints would refuse newer requirements. Only these must stay.
          kept=$(mktemp)
          pip list --format=freeze | grep -iE '^(torch|transformer.engine|numpy)==' >"$kept"
          PIP_CONSTRAINT=$kept pip install "$FP8_SUITE"
      - name: Check
        run: |
          mkdir -p fp8-state/baselines
          selection=$FP8_EACH_CHANGE required=
          if [[ $NIGHTLY == true ]]; then selection=$FP8_EACH_NIGHT; fi
          if [[ $FP8_REQUIRE_BASELINE == true ]]; then required=--require=baseline; fi
          if [[ $FP8_ACCEPT == true ]]; then
            printf '%s\n' fp8-state/history/*.json | tail -n 5 |
              xargs te-conformance baselines --baselines=fp8-state/baselines --from
          fi
          status=0
          # shellcheck disable=SC2086 # Each setting is several arguments.
          te-conformance run $selection $FP8_ARGS $FP8_REQUIRE $required --benchmark-compare \
            --baselines=fp8-state/baselines --report=report --junitxml=report/junit.xml || status=$?
          # To accept a change that compare finds, add the --accept=... that it prints.
          if [[ $NIGHTLY == true ]] && compgen -G 'fp8-state/history/*.json' >/dev/null; then
            te-conformance compare --by-time --html=report/history.html \
              fp8-state/history/*.json report || status=$?
          fi
          exit "$status"
      - name: Keep the night, and sum up
        if: ${{ !cancelled() }}
        run: |
          if [[ ! -f report/results.json ]]; then
            echo "The run did not start. If its log says that the required baseline is missing," \
              "restore fp8-state from a nightly job's artifact." >>"$GITHUB_STEP_SUMMARY"
            exit 1
          fi
          options=() status=0
          if [[ $NIGHTLY == true ]]; then options+=(--add); fi
          if [[ $FP8_REQUIRE_BASELINE == true ]]; then options+=(--require=baseline); fi
          te-conformance nights fp8-state report "${options[@]}" >>"$GITHUB_STEP_SUMMARY" || status=$?
          { echo; cat report/summary.md; } >>"$GITHUB_STEP_SUMMARY"
          exit "$status"
      - if: ${{ !cancelled() && env.NIGHTLY == 'true' && hashFiles('fp8-state/history/*') != '' }}
        uses: actions/cache/save@v4
        with:
          path: fp8-state
          key: fp8-${{ matrix.gpu }}/${{ github.run_id }}-${{ github.run_attempt }}
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: fp8-report-${{ matrix.gpu }}
          path: |
            report
            fp8-state/baselines

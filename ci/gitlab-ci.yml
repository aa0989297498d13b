# Copy to .gitlab-ci.yml in any repository, fill in `variables` and `GPU`, and add a nightly schedule.
# It needs runners that give their containers an FP8 GPU. docs/ci.md explains the settings.
variables:
  # A git URL with a tag or a commit, such as git+https://HOST/te-conformance@TAG, or a wheel.
  FP8_SUITE: ""
  # Your own, such as --model=config.json --checks=tests/fp8
  FP8_ARGS: ""
  # The end of the job's log says when to make this true.
  FP8_REQUIRE_BASELINE: "false"
  # Run the schedule once with this true to make the last five nights the baseline.
  FP8_ACCEPT: "false"
  FP8_REQUIRE: --require=gpu --require=fp8 --require=te
  FP8_EACH_CHANGE: -m fp8
  FP8_EACH_NIGHT: --level=full --soak=10m

fp8:
  image: nvcr.io/nvidia/pytorch:26.09-py3
  parallel:
    matrix:
      - GPU: [h100] # A tag of your runners for each model of GPU.
  tags: [$GPU]
  resource_group: $GPU # Timings need the GPU to themselves.
  timeout: 90m
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"
      variables: { NIGHTLY: "false", CACHE_POLICY: pull }
    - if: $CI_PIPELINE_SOURCE == "schedule"
      variables: { NIGHTLY: "true", CACHE_POLICY: pull-push }
  # Several runners need a distributed cache to share it.
  cache:
    key: fp8-$GPU
    paths: [fp8-state]
    policy: $CACHE_POLICY
    unprotect: true # Merge requests read what the protected branch's nights wrote.
    when: always
  artifacts:
    when: always
    paths: [report, fp8-state/baselines]
    reports:
      junit: report/junit.xml
  before_script:
    - |
      case $FP8_SUITE in
        git+*://*/*@?* | *.whl) ;;
        *) echo "Set FP8_SUITE to a git URL that ends in @TAG, or to a wheel." >&2; exit 2 ;;
      esac
      # The image's own constraints would refuse newer requirements. Only these must stay.
      kept=$(mktemp)
      pip list --format=freeze | grep -iE '^(torch|transformer.engine|numpy)==' >"$kept"
      PIP_CONSTRAINT=$kept pip install "$FP8_SUITE"
  script:
    - |
      mkdir -p fp8-state/baselines
      selection=$FP8_EACH_CHANGE required= add= status=0
      if [[ $NIGHTLY == true ]]; then selection=$FP8_EACH_NIGHT add=--add; fi
      if [[ $FP8_REQUIRE_BASELINE == true ]]; then required=--require=baseline; fi
      if [[ $NIGHTLY == true && $FP8_ACCEPT == true ]]; then
        printf '%s\n' fp8-state/history/*.json | tail -n 5 |
          xargs te-conformance baselines --baselines=fp8-state/baselines --from
      fi
      te-conformance run $selection $FP8_ARGS $FP8_REQUIRE $required --benchmark-compare \
        --baselines=fp8-state/baselines --report=report --junitxml=report/junit.xml || status=$?
      # To accept a change that compare finds, add the --accept=... that it prints.
      if [[ $NIGHTLY == true ]] && compgen -G 'fp8-state/history/*.json' >/dev/null; then
        te-conformance compare --by-time --html=report/history.html \
          fp8-state/history/*.json report || status=$?
      fi
      te-conformance nights fp8-state report $add $required || status=$?
      exit "$status"

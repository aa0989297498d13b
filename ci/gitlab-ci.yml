# Copy to .gitlab-ci.yml. Needs a runner tagged `gpu` that gives its containers an FP8 GPU.
.fp8:
  image: nvcr.io/nvidia/pytorch:26.09-py3
  tags: [gpu]
  resource_group: gpu # Timings need the GPU to themselves.
  artifacts:
    when: always
    paths: [report]
    reports:
      junit: report/junit.xml

fp8:
  extends: .fp8
  script:
    - >-
      ci/env pytest -m fp8 --require gpu --require fp8 --require te
      --benchmark-compare --report=report --junitxml=report/junit.xml
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"

fp8-nightly:
  extends: .fp8
  timeout: 90m
  # The last 120 nights, good or bad: a slow drift shows only over many.
  # Several runners need a distributed cache to share them.
  cache:
    key: fp8-history
    paths: [history]
    when: always
  script:
    - status=0
    - >-
      ci/env pytest --level full --require gpu --require fp8 --require te
      --benchmark-compare --report=report --junitxml=report/junit.xml || status=$?
    # To accept a slowdown or a removed check, add the --accept=... that compare prints.
    - |
      if ls history/*.json >/dev/null 2>&1; then
        ci/env te_conformance compare --by-time --html=report/history.html history/*.json report || status=$?
      fi
    - mkdir -p history
    - cp report/results.json "history/$(date -u +%Y-%m-%dT%H%M%SZ).json"
    - printf '%s\n' history/*.json | head -n -120 | xargs rm -f
    - exit "$status"
  rules:
    - if: $CI_PIPELINE_SOURCE == "schedule"

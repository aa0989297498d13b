# Copy to .gitlab-ci.yml. Needs a runner tagged `gpu` that gives its containers an FP8 GPU.
.fp8:
  image: nvcr.io/nvidia/pytorch:26.09-py3
  tags: [gpu]
  resource_group: gpu # Timings need the GPU to themselves.
  script:
    - >-
      ci/env pytest -m "$MARKERS" --level "$LEVEL" --require gpu --require fp8 --require te
      --benchmark-compare --report=report --junitxml=report/junit.xml
  artifacts:
    when: always
    paths: [report]
    reports:
      junit: report/junit.xml

fp8:
  extends: .fp8
  variables:
    MARKERS: fp8
    LEVEL: quick
  rules:
    - if: $CI_PIPELINE_SOURCE == "merge_request_event"

fp8-nightly:
  extends: .fp8
  timeout: 90m
  variables:
    MARKERS: ""
    LEVEL: full
  rules:
    - if: $CI_PIPELINE_SOURCE == "schedule"

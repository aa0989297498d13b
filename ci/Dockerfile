# docker build -f ci/Dockerfile -t te-conformance .
# docker run --rm --gpus all --ipc=host te-conformance
ARG BASE=nvcr.io/nvidia/pytorch:26.09-py3
FROM ${BASE}
COPY pyproject.toml README.md /opt/te-conformance/
COPY baselines /opt/te-conformance/baselines
COPY suite /opt/te-conformance/suite
# NGC's PIP_CONSTRAINT pins the image's packages, so pip would refuse a requirement that is newer.
# Only what is under test must stay as it is.
RUN pip list --format=freeze | grep -iE '^(torch|transformer.engine|numpy)==' >/tmp/kept.txt \
    && PIP_CONSTRAINT=/tmp/kept.txt pip install --no-cache-dir /opt/te-conformance
CMD ["te-conformance", "run", "-m", "fp8", "--require=gpu", "--require=fp8", "--require=te"]

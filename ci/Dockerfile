# docker build -f ci/Dockerfile -t te-conformance .
# docker run --rm --gpus all --ipc=host te-conformance
ARG BASE=nvcr.io/nvidia/pytorch:25.04-py3
FROM ${BASE}
COPY pyproject.toml README.md /opt/te-conformance/
COPY baselines /opt/te-conformance/baselines
COPY suite /opt/te-conformance/suite
# The image's own torch and Transformer Engine meet the requirements, so pip leaves them alone.
RUN pip install --no-cache-dir /opt/te-conformance
CMD ["te-conformance", "run", "-m", "fp8", "--require=gpu", "--require=fp8", "--require=te"]

# Build from the repository's root: docker build -f deploy/Dockerfile -t reshard:0.1.0 .
# For GPU workers, add --build-arg BASE=rayproject/ray:2.61.0-py311-gpu
ARG BASE=rayproject/ray:2.61.0-py311
FROM ${BASE}

COPY --chown=ray pyproject.toml README.md LICENSE /tmp/reshard/
COPY --chown=ray reshard /tmp/reshard/reshard
RUN pip install --no-cache-dir "/tmp/reshard[routers]" "ray==2.61.0" && rm -rf /tmp/reshard

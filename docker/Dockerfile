# One recipe for every node, built from the repository's root:
#
#   docker build -f docker/Dockerfile -t finfarm .
#   docker build -f docker/Dockerfile -t finfarm-rocm --build-arg BASE=rocm/dev-ubuntu-24.04:7.2.4 .
#
# The compilers come as wheels, and NVIDIA's container runtime mounts the CUDA driver, so the plain image
# serves as API, compile worker and CUDA worker. Only a ROCm worker needs more: the HIP runtime.
ARG BASE=ubuntu:24.04
FROM ${BASE}

# A pinned version would vanish from Ubuntu's archive at its next security update.
# hadolint ignore=DL3008
RUN apt-get update \
    && apt-get install -y --no-install-recommends python3-venv \
    && rm -rf /var/lib/apt/lists/* \
    && python3 -m venv /opt/finfarm \
    && useradd --uid 10001 --create-home finfarm

# The lock file's second line is the command that renews it.
COPY docker/requirements.txt /src/
RUN /opt/finfarm/bin/pip install --no-cache-dir --require-hashes --only-binary :all: -r /src/requirements.txt

COPY pyproject.toml README.md LICENSE /src/
COPY finfarm /src/finfarm
RUN /opt/finfarm/bin/pip install --no-cache-dir --no-index --no-build-isolation /src

ENV PATH=/opt/finfarm/bin:$PATH \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
USER 10001
WORKDIR /home/finfarm
EXPOSE 8000

# This suits the default command. For a worker it is `finfarm worker --check`, as in compose.yaml.
HEALTHCHECK --interval=30s --timeout=10s --start-period=60s \
    CMD ["python", "-c", "import urllib.request as web; web.urlopen('http://127.0.0.1:8000/healthz')"]
ENTRYPOINT ["finfarm"]
CMD ["serve", "--host", "0.0.0.0", "--port", "8000"]

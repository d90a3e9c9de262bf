# Three images, one for each target: data, training and serving. From the repository's root:
#
#   docker build --file images/Dockerfile --target training --tag REGISTRY/k3-training:0.1.0 \
#       --build-arg K3_COMMIT=$(git rev-parse HEAD) .
#
# They have never been built. Their Python requirements resolve: see images/lock.sh.

FROM nvidia/cuda:13.0.1-devel-ubuntu22.04 AS cuda

FROM python:3.11.14-slim-bookworm AS base
# g++ builds the CPU's kernels and Triton's launchers, and bubblewrap isolates a model's programs.
# Chromium grades web pages, and a run's first task already tries that.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap chromium fonts-dejavu-core g++ \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --create-home --uid 1000 k3 \
    && pip install --no-cache-dir uv==0.13.15
ENV UV_SYSTEM_PYTHON=1 UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1 PYTHONUNBUFFERED=1
WORKDIR /home/k3

# Built once, so that all three images hold the same code: a task refuses any other.
FROM base AS wheel
COPY . /source
RUN uv build --wheel --out-dir /wheel /source

FROM base AS gpu
# PyTorch brings CUDA's libraries, but DeepSpeed and vLLM also look for its compiler.
COPY --from=cuda /usr/local/cuda-13.0 /usr/local/cuda
ENV CUDA_HOME=/usr/local/cuda PATH=/usr/local/cuda/bin:$PATH \
    LD_LIBRARY_PATH=/usr/local/nvidia/lib64 NVIDIA_DRIVER_CAPABILITIES=compute,utility

FROM base AS data
RUN --mount=source=images/data.txt,target=/tmp/pins.txt \
    uv pip install --no-deps --torch-backend cpu --requirements /tmp/pins.txt
RUN --mount=from=wheel,source=/wheel,target=/wheel uv pip install --no-deps /wheel/*.whl
ARG K3_COMMIT
ENV K3_COMMIT=$K3_COMMIT
USER 1000

FROM gpu AS training
RUN --mount=source=images/training.txt,target=/tmp/pins.txt \
    uv pip install --no-deps --requirements /tmp/pins.txt
RUN --mount=from=wheel,source=/wheel,target=/wheel uv pip install --no-deps /wheel/*.whl
ARG K3_COMMIT
ENV K3_COMMIT=$K3_COMMIT
USER 1000

FROM gpu AS serving
RUN --mount=source=images/serving.txt,target=/tmp/pins.txt \
    uv pip install --no-deps --requirements /tmp/pins.txt
RUN --mount=from=wheel,source=/wheel,target=/wheel uv pip install --no-deps /wheel/*.whl
ARG K3_COMMIT
ENV K3_COMMIT=$K3_COMMIT
USER 1000

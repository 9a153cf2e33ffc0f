# From the repository's root:
#   docker build -f infra/Dockerfile -t recombo .
#   docker build -f infra/Dockerfile -t recombo:cuda --build-arg TORCH=cu130 .
# PyTorch's CUDA wheels bring their own libraries, so one base serves both.
FROM python:3.11-slim-bookworm
ARG TORCH=cpu

# DVC needs git, and KubeRay's probes need wget. PyTorch runs some CUDA matmuls through Triton,
# which compiles its launcher with gcc.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends gcc git libc6-dev wget \
    && rm -rf /var/lib/apt/lists/*

COPY constraints.txt /source/
# PyTorch's index lacks the pinned versions of its dependencies. The next install brings them.
RUN pip install --no-cache-dir --no-deps --constraint /source/constraints.txt \
    --index-url "https://download.pytorch.org/whl/${TORCH}" torch
COPY pyproject.toml README.md LICENSE /source/
COPY pipeline /source/pipeline
COPY stages /source/stages
RUN pip install --no-cache-dir --constraint /source/constraints.txt \
    "/source[cluster]" psycopg2-binary

RUN useradd --create-home --uid 1000 recombo \
    && install --directory --owner recombo /studies
USER 1000
WORKDIR /studies
# With this file in its home, Ray's dashboard does not ask cloud metadata addresses where it is.
RUN echo '{}' > /home/recombo/ray_bootstrap_config.yaml
# GKE mounts the NVIDIA driver here.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64 \
    PATH=$PATH:/usr/local/nvidia/bin
ENV RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=disabled:// \
    MLFLOW_DISABLE_TELEMETRY=true \
    DVC_NO_ANALYTICS=1
CMD ["recombo", "--help"]

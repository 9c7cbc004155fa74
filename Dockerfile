# PyTorch's wheels bring their own CUDA libraries, so the node has to provide only NVIDIA's driver.
FROM python:3.14-slim-trixie

# Triton and torch.compile need a C and a C++ compiler.
RUN apt-get update && apt-get install -y --no-install-recommends g++ && rm -rf /var/lib/apt/lists/*

# The wheels on PyPI are built for CUDA 13.2. For an older driver or card, give the index of another build:
#   docker build --build-arg TORCH_INDEX=https://download.pytorch.org/whl/cu126 .
ARG TORCH_INDEX=https://pypi.org/simple
ARG TORCH="torch==2.16.0 torchvision==0.29.2"
RUN pip install --no-cache-dir --index-url "$TORCH_INDEX" $TORCH

WORKDIR /app
COPY setup.cfg pyproject.toml README.md LICENSE ./
COPY evoseed_ray evoseed_ray
COPY jobs jobs
COPY cluster/settings/settings.env ./
# Naming torch again makes pip fail, rather than replace it, if a dependency asks for another release.
RUN . ./settings.env && pip install --no-cache-dir $TORCH "ray[default]==$RAY_VERSION" ".[hub]"

RUN useradd --create-home --uid 1000 evoseed && install -d -o evoseed /cache
USER 1000
# GKE mounts the driver in /usr/local/nvidia, and does not tell the dynamic loader about it.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64:/usr/local/nvidia/lib \
    NVIDIA_DRIVER_CAPABILITIES=compute,utility
# By default the compiler starts a process for each core of the node (up to 32), whatever the limits of the pod are.
ENV TORCHINDUCTOR_COMPILE_THREADS=4
ENV RAY_USAGE_STATS_ENABLED=0 \
    RAY_USAGE_STATS_REPORT_URL=off \
    EVOSEED_CACHE=/cache/evoseed \
    HF_HOME=/cache/huggingface \
    TORCH_HOME=/cache/torch

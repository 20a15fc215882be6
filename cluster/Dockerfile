# From the repository's root:  docker build -f cluster/Dockerfile -t rollcast .
# PyPI's torch brings its own CUDA libraries, so one image serves CPU and GPU nodes.
FROM python:3.11-slim

# `compile` needs g++, `ray up` rsync, and KubeRay's probes wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ git rsync wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/rollcast
COPY pyproject.toml constraints.txt README.md ./
COPY src src
COPY algorithms algorithms
COPY envs envs
COPY tune_configs tune_configs
RUN pip install --no-cache-dir -c constraints.txt '.[mujoco,onnx]' boto3

RUN useradd --create-home ray
USER ray
WORKDIR /home/ray
ENV RAY_USAGE_STATS_ENABLED=0

# From the repository's root:  docker build -f cluster/Dockerfile -t rollcast .
# PyPI's torch brings its own CUDA 13 libraries, so one image serves CPU and GPU nodes. A GPU node
# needs NVIDIA's driver 580 or later, and a Turing GPU (T4) or a newer one: not a V100.
FROM python:3.11-slim

# `compile` needs g++, MuJoCo's images OSMesa, `ray up` ssh and rsync, and KubeRay's probes wget.
RUN apt-get update \
    && apt-get install -y --no-install-recommends g++ git libosmesa6 openssh-client rsync wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/rollcast
COPY pyproject.toml constraints.txt README.md ./
COPY src src
COPY algorithms algorithms
COPY envs envs
COPY tune_configs tune_configs
RUN pip install --no-cache-dir -c constraints.txt '.[atari,dmc,graph,mujoco,multiagent,onnx,simulators,video]' boto3

# The host's `ubuntu` is 1000 too, so the token that `ray up` mounts can be read.
RUN useradd --create-home --uid 1000 ray
USER ray
WORKDIR /home/ray
# `ray up` mounts files below /root unless the image itself names a HOME.
ENV HOME=/home/ray
# GKE mounts the driver here. NVIDIA_VISIBLE_DEVICES is left to whatever starts the container:
# set here, it would show a node's GPUs to pods that asked for none.
ENV LD_LIBRARY_PATH=/usr/local/nvidia/lib64
ENV NVIDIA_DRIVER_CAPABILITIES=compute,utility
ENV RAY_USAGE_STATS_ENABLED=0

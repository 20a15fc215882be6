"""Join remote learners into one torch process group, on Ray's own network interface."""

import datetime
import os
import socket

import psutil
import ray
import torch
from torch import distributed

_TIMEOUT = datetime.timedelta(minutes=10)


def listen() -> socket.socket:
    """Rank 0's socket. Left to itself, torch would listen on every interface."""
    address = ray.util.get_node_ip_address()
    family = socket.AF_INET6 if ":" in address else socket.AF_INET
    return socket.create_server((address, 0), family=family)


def backend_for(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" else "gloo"


def join(
    address: tuple[str, int],
    listener: socket.socket | None,
    rank: int,
    size: int,
    device: torch.device,
) -> None:
    own_address = ray.util.get_node_ip_address()
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == own_address for entry in entries):
            # By default both go by the host name, which often resolves to another interface.
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    store = distributed.TCPStore(
        *address,
        world_size=size,
        is_master=listener is not None,
        timeout=_TIMEOUT,
        master_listen_fd=listener.detach() if listener else None,
    )
    distributed.init_process_group(
        backend_for(device), store=store, rank=rank, world_size=size, timeout=_TIMEOUT
    )

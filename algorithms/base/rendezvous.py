"""Join remote learners into one torch process group, on Ray's own network interface."""

import datetime
import os
import socket
import tempfile
from pathlib import Path

import psutil
import ray
import torch
from torch import distributed

Address = Path | tuple[str, int]
_TIMEOUT = datetime.timedelta(minutes=10)


class Rendezvous:
    """Where learners find each other: a file on one node, or else a port of the first learner.

    torch's TCP store looks its peers up in DNS, which an embedded Ray must not do.
    """

    def __init__(self, one_node: bool) -> None:
        self.address: Address
        self.listener: socket.socket | None = None
        if one_node:
            self._folder = tempfile.TemporaryDirectory(prefix="rollcast-learners-")
            self.address = Path(self._folder.name, "store")
        else:
            # Left to itself, torch would listen on every interface.
            host = ray.util.get_node_ip_address()
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self.listener = socket.create_server((host, 0), family=family)
            self.address = (host, self.listener.getsockname()[1])

    def close(self) -> None:
        if isinstance(self.address, Path):
            self._folder.cleanup()


def backend_for(device: torch.device) -> str:
    return "nccl" if device.type == "cuda" else "gloo"


def join(
    address: Address, hosted: Rendezvous | None, rank: int, size: int, device: torch.device
) -> None:
    own_address = ray.util.get_node_ip_address()
    for interface, entries in psutil.net_if_addrs().items():
        if any(entry.address == own_address for entry in entries):
            # By default both go by the host name, which often resolves to another interface.
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    store: distributed.Store
    if isinstance(address, Path):
        store = distributed.FileStore(str(address), size)
    else:
        store = distributed.TCPStore(
            *address,
            world_size=size,
            is_master=hosted is not None,
            timeout=_TIMEOUT,
            master_listen_fd=hosted.listener.detach() if hosted and hosted.listener else None,
        )
    distributed.init_process_group(
        backend_for(device), store=store, rank=rank, world_size=size, timeout=_TIMEOUT
    )

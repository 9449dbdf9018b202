"""Queries a cluster's partitions, and reduces a resource request to their limits."""

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from synthtrial.slurm.commands import run_command

USABLE_MEMORY_FRACTION = 0.95  # A node reserves some of its memory for the operating system.


class Node(NamedTuple):
    """The resources of one compute node."""

    cores: int
    mem_mb: int
    gpu_types: tuple[str, ...]  # A GPU without a type has the type "".

    def has_gpu(self, gpu_type: str) -> bool:
        """Returns whether the node has a GPU of `gpu_type`, or any GPU if `gpu_type` is empty."""
        return gpu_type in self.gpu_types if gpu_type else bool(self.gpu_types)


class Partition(NamedTuple):
    """A partition. A limit that is not set is infinite."""

    name: str
    is_default: bool
    is_up: bool
    max_minutes: float
    max_cores_per_node: float
    max_mem_mb_per_node: float
    nodes: list[Node]

    @property
    def gpu_types(self) -> list[str]:
        return sorted({gpu_type for node in self.nodes for gpu_type in node.gpu_types})


class ResourceRequest(NamedTuple):
    """The size of a job. None selects the partition's default."""

    minutes: int | None
    cores: int
    mem_mb: int | None


def query_partitions(*options: str) -> dict[str, Partition]:
    """Returns all partitions by name, including hidden ones. `options` are passed to `sinfo` and `scontrol`."""
    nodes = _query_nodes(options)
    partitions = {}
    for line in run_command("scontrol", *options, "--all", "--oneliner", "show", "partition").splitlines():
        fields = dict(re.findall(r"(\w+)=(\S*)", line))
        name = fields.get("PartitionName")
        if name:
            partitions[name] = Partition(
                name=name,
                is_default=fields.get("Default") == "YES",
                is_up=fields.get("State") == "UP",
                max_minutes=_parse_minutes(fields.get("MaxTime", "")),
                max_cores_per_node=_parse_limit(fields.get("MaxCPUsPerNode", "")),
                max_mem_mb_per_node=_parse_limit(fields.get("MaxMemPerNode", "")),
                nodes=nodes.get(name, []),
            )
    return partitions


def select_partitions(partitions: Mapping[str, Partition], names: str | None) -> list[Partition]:
    """Returns the `partitions` in the comma-separated list `names`, or the default partition if `names` is empty."""
    if not names:
        return [partition for partition in partitions.values() if partition.is_default]
    return [partition for partition in partitions.values() if partition.name in names.split(",")]


def fit_request(request: ResourceRequest, partitions: Sequence[Partition], gpu_type: str | None) -> ResourceRequest:
    """Returns `request`, reduced to the limits of each of `partitions` and to the size of one of its nodes.

    Args:
        request: The size that the job asks for.
        partitions: The partitions that the job is submitted to.
        gpu_type: The GPU type that a node must have. It is "" for any GPU, and None for a job without a GPU.
    """
    minutes = request.minutes or math.inf
    cores = float(request.cores)
    mem_mb = request.mem_mb or math.inf
    for partition in partitions:
        minutes = min(minutes, partition.max_minutes)
        cores = min(cores, partition.max_cores_per_node)
        mem_mb = min(mem_mb, partition.max_mem_mb_per_node)
        nodes = [node for node in partition.nodes if gpu_type is None or node.has_gpu(gpu_type)]
        node_sizes = [(min(mem_mb, node.mem_mb * USABLE_MEMORY_FRACTION), min(cores, node.cores)) for node in nodes]
        mem_mb, cores = max(node_sizes, default=(mem_mb, cores))
    return ResourceRequest(request.minutes and int(minutes), int(cores), request.mem_mb and int(mem_mb))


def _query_nodes(options: Sequence[str]) -> dict[str, list[Node]]:
    """Returns the nodes of each partition."""
    nodes = defaultdict(list)
    for line in run_command("sinfo", *options, "--all", "--Node", "--noheader", "--format=%R|%c|%m|%G").splitlines():
        fields = line.strip().split("|")
        if len(fields) == 4:
            partition_name, cores, mem_mb, gres = fields
            gpu_types = re.findall(r"(?:^|,)gpu:(?:([^:,()]+):)?\d", re.sub(r"\(.*?\)", "", gres))
            nodes[partition_name].append(Node(int(cores.rstrip("+")), int(mem_mb.rstrip("+")), tuple(gpu_types)))
    return nodes


def _parse_limit(text: str) -> float:
    return float(text) if text.isdecimal() else math.inf


def _parse_minutes(text: str) -> float:
    match = re.fullmatch(r"(?:(\d+)-)?(\d+):(\d+):\d+", text)
    if not match:
        return math.inf
    days, hours, minutes = (int(group or 0) for group in match.groups())
    return max((days * 24 + hours) * 60 + minutes, 1)

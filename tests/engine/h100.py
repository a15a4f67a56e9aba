"""XLA's GPU compiler, aimed at an H100 that need not be there, and what its programs would ask of the card.

Nothing is run and nothing is autotuned, so a matrix product gets a default tiling.
"""

import functools
import importlib.metadata
import math
import os
import pathlib
import re
import subprocess
import tempfile
from typing import NamedTuple
from unittest import mock

import jax
from jax.experimental import topologies
from test_cuda_lowering import H100, pretending_gpu

# XLA's description of the card, from NVIDIA's figures.
TARGET = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100"
gpu_device_info {
  name: "NVIDIA H100"
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
  l2_cache_size: 52428800 device_memory_size: 84942979072 memory_bandwidth: 3352320000000
}
"""
# The library that would take large sorts cannot be set up without a card.
OPTIONS = {"xla_gpu_enable_cub_radix_sort": False}


@functools.cache
def on_card():
    device = topologies.get_topology_desc(platform="cuda", target_config=TARGET, topology="1x1x1").devices[0]
    return jax.sharding.make_single_device_sharding(device)


def compiled(function, *shapes, **options):
    """`function` of arrays of these shapes, with the branches and tiles that jaxstab chooses for a GPU."""
    shapes = jax.tree.map(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype, sharding=on_card()), shapes)
    mesh = jax.sharding.AbstractMesh((), (), abstract_device=jax.sharding.AbstractDevice(*H100))
    with pretending_gpu(), jax.sharding.use_abstract_mesh(mesh):
        lowered = jax.jit(function).lower(*shapes)
    return lowered.compile(OPTIONS | options)


class Instruction(NamedTuple):
    size: int
    opcode: str
    operands: list[str]
    attributes: str

    def calls(self, role):
        return re.search(rf"{role}=%([\w.-]+)", self.attributes)[1]


_INSTRUCTION = re.compile(r"^ +(?:ROOT )?%(\S+) = (.*?) ([a-z][\w-]*)\((.*?)\)(,.*)?$", re.M)
_NO_KERNEL = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast", "after-all", "opt-barrier"}
_TAKES_A_PART = {"slice", "dynamic-slice", "gather"}


def bytes_of(shape):
    """Without the workspace that a library call returns beside its result."""
    shape = re.sub(r", s8\[\d+\]\S*\)$", "", shape)
    arrays = re.findall(r"\b(?:pred|[a-z]+(\d+))\[([\d,]*)\]", shape)
    return sum(int(bits or 8) // 8 * math.prod(map(int, re.findall(r"\d+", dims))) for bits, dims in arrays)


class Loop(NamedTuple):
    """One turn of a loop, apart from the loops and branches inside it. `turns` is 0 if the data decide."""

    turns: int
    kernels: int
    bytes: int


class Outline:
    """Of a compiled program. `launches` counts a loop that the data end once, and every branch."""

    def __init__(self, program):
        self.temporary_bytes = program.memory_analysis().temp_size_in_bytes
        self.loops = []
        self._computations = {}
        for entry, name, body in re.findall(
            r"^(ENTRY )?%(\S+) [^\n]*\{$(.*?)^\}", program.as_text(), re.M | re.S
        ):
            self._computations["entry" if entry else name] = {
                name: Instruction(bytes_of(shape), opcode, re.findall(r"[\w.-]+", operands), attributes)
                for name, shape, opcode, operands, attributes in _INSTRUCTION.findall(body)
            }
        self.launches, self.bytes = self._walk("entry", 1)

    def _walk(self, name, turns):
        """The launches and bytes of a computation and all that it calls."""
        instructions = self._computations[name]
        own, inner = [], []
        for each in instructions.values():
            if each.opcode == "while":
                count = re.search(r'"known_trip_count":\{"n":"(\d+)"', each.attributes)
                inner.append(self._walk(each.calls("body"), int(count[1]) if count else 0))
            elif each.opcode in ("conditional", "call"):
                called = re.findall(r"%([\w.-]+)", each.attributes)
                inner += [self._walk(branch, 1) for branch in called if branch in self._computations]
            elif each.opcode not in _NO_KERNEL and not each.opcode.endswith("-done"):
                own.append((1, self._traffic(each, instructions)))
        if turns != 1:
            self.loops.append(Loop(turns, len(own), sum(size for _, size in own)))
        return [max(turns, 1) * sum(part[k] for part in own + inner) for k in (0, 1)]

    def _traffic(self, kernel, instructions):
        """The bytes that a kernel reads and writes, as if there were no cache."""
        read = [instructions[name].size for name in kernel.operands if name in instructions]
        written = kernel.size
        if kernel.opcode != "fusion":
            return written + sum(read)
        fused = self._computations[kernel.calls("calls")]
        for name, parameter in fused.items():
            if parameter.opcode == "parameter":
                place, users = int(parameter.operands[0]), list(_users(name, fused))
                parts = [user.size for user, is_first in users if is_first and user.opcode in _TAKES_A_PART]
                updates = [
                    is_first and user.opcode in ("dynamic-update-slice", "scatter")
                    for user, is_first in users
                ]
                if len(parts) + sum(updates) == len(users):
                    # What is updated in place is not written whole.
                    written -= min(written, read[place]) if any(updates) else 0
                    read[place] = min(read[place], sum(parts))
        return written + sum(read)


def _users(name, instructions):
    """Each instruction that reads this value or a view of it, and whether as its first operand."""
    for other, user in instructions.items():
        if name in user.operands:
            yield from (
                _users(other, instructions)
                if user.opcode == "bitcast"
                else [(user, user.operands[0] == name)]
            )


def spilled_bytes(kernel, function, *shapes):
    """What `ptxas` must move out of registers in the kernel of this name, which `function` launches."""
    ptxas = next(
        file for file in importlib.metadata.files("nvidia-cuda-nvcc") if file.name == "ptxas"
    ).locate()
    with tempfile.TemporaryDirectory() as folder:
        with mock.patch.dict(os.environ, MOSAIC_GPU_DUMP_TO=folder, MOSAIC_GPU_DUMP_PTX="1"):
            compiled(function, *shapes, xla_dump_to=folder, xla_dump_emitter_re="ptx")
        (source,) = (
            path for path in pathlib.Path(folder).glob("*.ptx") if f".entry {kernel}" in path.read_text()
        )
        command = [ptxas, "--verbose", "--gpu-name=sm_90a", f"--output-file={folder}/kernel.cubin", source]
        log = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    return int(re.search(r"(\d+) bytes spill stores", log)[1])

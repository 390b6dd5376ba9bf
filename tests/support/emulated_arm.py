"""The CPU backend's Arm kernels, cross-compiled and run under qemu-user, behind the real ops.

Each call's tensors are copied into memory shared with tests/arm/serve.cpp, and back.
"""

import contextlib
import ctypes
import mmap
import os
import subprocess
import tempfile
from functools import cache
from unittest import mock

import numpy as np
import torch
from torch.utils._pytree import tree_leaves

from lateops._backends import cpu, cpu_search
from lateops._core.problem import Problem
from lateops._core.rows import TableRows
from support import builds

ARENA_BYTES = 1 << 28


class RemoteKernels:
    def __init__(self, name):
        cross = {"CMAKE_SYSTEM_NAME": "Linux", "CMAKE_SYSTEM_PROCESSOR": "aarch64"}
        folder = builds.cmake(
            "arm",
            builds.ROOT / "tests/arm",
            "serve",
            CMAKE_CXX_COMPILER="aarch64-linux-gnu-g++",
            **cross,
        )
        self.file = tempfile.TemporaryFile()  # noqa: SIM115, since it lasts as long as the tests
        file = self.file.fileno()
        os.ftruncate(file, ARENA_BYTES)
        self.arena, self.tensors, self.tables = np.frombuffer(mmap.mmap(file, 0), np.uint8), [], []
        command = ["qemu-aarch64", folder / "serve", name, str(file), str(ARENA_BYTES)]
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, pass_fds=[file]
        )
        self.base = int.from_bytes(self.process.stdout.read(8), "little")

    def watching(self, pack):
        def watched(*arguments):
            found = list(arguments)
            if isinstance(problem := arguments[0], Problem):
                found.append(vars(problem.fold))
                if isinstance(rows := problem.d.rows, TableRows):
                    found.append(list(rows.items))
                    self.tables.append(rows.addresses.numpy())
            self.tensors += [t for t in tree_leaves(found) if torch.is_tensor(t)]
            return pack(*arguments)

        return watched

    def _call(self, letter, structs):
        storages = {
            t.untyped_storage().data_ptr(): t.untyped_storage().nbytes() for t in self.tensors
        }
        sizes = np.array(list(storages.values()))
        places = dict(
            zip(storages, (np.cumsum(sizes // 64 + 1) - sizes // 64 - 1) * 64, strict=True)
        )
        words = np.frombuffer(structs, np.int64).copy()
        tables = [table.copy() for table in self.tables]
        for table in (words, *self.tables):
            before = table.copy()
            for start, size in storages.items():
                table[(before >= start) & (before < start + size)] += (
                    self.base + places[start] - start
                )
        views = [
            (
                np.ctypeslib.as_array((ctypes.c_uint8 * size).from_address(start)),
                self.arena[places[start] :][:size],
            )
            for start, size in storages.items()
        ]
        for here, there in views:
            there[:] = here
        self.process.stdin.write(letter + words.tobytes())
        self.process.stdin.flush()
        reply = self.process.stdout.read(1)
        assert reply, "the Arm kernels crashed"
        for here, there in views:
            if not np.array_equal(here, there):  # inputs may be read-only
                here[:] = there
        for table, before in zip(self.tables, tables, strict=True):
            table[:] = before
        self.tensors, self.tables = [], []
        return reply == b"\1"

    def forward(self, problem, *_):
        return self._call(b"f", problem)

    def backward(self, problem, gradients, *_):
        return self._call(b"b", problem + gradients)

    def shortlist(self, request, runs, *_):
        self._call(b"s", request + runs)


_kernels = cache(RemoteKernels)


@contextlib.contextmanager
def emulated(name):
    kernels = _kernels(name)
    packers = {
        pack: kernels.watching(getattr(cpu, pack)) for pack in ("pack_problem", "pack_gradients")
    }
    with (
        mock.patch.multiple(cpu, INSTRUCTION_SETS={name: kernels}, instruction_set=name, **packers),
        mock.patch.object(cpu, "launcher", return_value=None),  # bare addresses cannot be copied
        mock.patch.object(
            cpu_search, "pack_shortlist", kernels.watching(cpu_search.pack_shortlist)
        ),
    ):
        yield

"""Compiles the C files for this processor, keeps the result in the cache, and calls into it."""

import ctypes
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from torch import Tensor

from burnish.caching import cache_folder
from burnish.errors import shorten
from burnish.model.native.structs import address
from burnish.model.processor import processor_name

SOURCES = Path(__file__).parent
DTYPES = ("float32", "int16", "bfloat16")  # as kernels.h numbers them
# GCC's OpenMP is the one that torch has loaded, so both use the same threads.
_COMPILER = "gcc"
_FLAGS = ("-O3", "-fopenmp", "-fno-math-errno", "-shared", "-fPIC", "-Wl,-Bsymbolic")
_COMPILE_SECONDS = 300

Argument = Tensor | ctypes.Structure | ctypes.Array[Any] | int | float | None


class Unavailable(Exception):
    """Says why this machine cannot have the library."""


class Library:
    def __init__(self, path: Path) -> None:
        self._functions = ctypes.CDLL(str(path))
        self.block_size, self.spare_rows = (
            ctypes.c_int64.in_dll(self._functions, name).value
            for name in ("block_size", "spare_rows")
        )
        sizes = (ctypes.c_int64 * len(DTYPES)).in_dll(self._functions, "panel_sizes")
        self.panel_sizes: dict[str, int] = dict(zip(DTYPES, sizes, strict=True))

    @cached_property
    def has_amx(self) -> bool:
        """Asking also gets the system's leave to use it."""
        return bool(self._functions.claim_amx())

    def call(self, name: str, *arguments: Argument) -> None:
        """A tensor is passed as its address, so the caller answers for its layout."""
        getattr(self._functions, name)(*map(_to_c, arguments))


def _to_c(argument: Argument) -> object:
    if type(argument) is int:
        return ctypes.c_int64(argument)
    if isinstance(argument, Tensor):
        return ctypes.c_void_p(address(argument))
    if isinstance(argument, ctypes.Structure | ctypes.Array):
        return ctypes.byref(argument)
    return None if argument is None else ctypes.c_float(argument)


@cache
def find_library(target: str = "native") -> Library | Unavailable:
    """`target` is a processor, as GCC's -march names it."""
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return Unavailable("it is written for Linux on x86-64")
    flags = (f"-march={target}", *_FLAGS)
    sources = [path.read_bytes() for path in sorted(SOURCES.glob("*.[ch]"))]
    name = hashlib.sha256(repr((processor_name(), flags, sources)).encode()).hexdigest()[:20]
    try:
        return _load(cache_folder("native") / f"{name}.so", flags)
    except (OSError, subprocess.TimeoutExpired) as error:
        return Unavailable(shorten(error, 200))
    except Unavailable as error:
        return error


def _load(cached: Path, flags: Sequence[str]) -> Library:
    try:
        return Library(cached)
    except OSError:  # not built yet, or damaged
        pass
    with tempfile.TemporaryDirectory() as folder:
        built = Path(folder, cached.name)
        _compile(built, flags)
        try:
            _keep(built, cached)
            return Library(cached)
        except OSError:  # without a usable cache, every run compiles
            return Library(built)


def _compile(output: Path, flags: Sequence[str]) -> None:
    if not (compiler := shutil.which(_COMPILER)):
        raise Unavailable(f"{_COMPILER} is not installed")
    command = [compiler, *flags, *map(str, sorted(SOURCES.glob("*.c"))), "-o", str(output), "-lm"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=_COMPILE_SECONDS)
    if done.returncode:
        errors = [
            line.partition("error")[2] for line in done.stderr.splitlines() if "error" in line
        ]
        raise Unavailable(f"{_COMPILER} failed{shorten(errors[0], 200) if errors else ''}")


def _keep(built: Path, cached: Path) -> None:
    """Whole or not at all: a truncated library would kill whatever loaded it."""
    cached.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.NamedTemporaryFile(dir=cached.parent, delete=False) as copy:
        copy.write(built.read_bytes())
        copy.flush()
        os.fsync(copy.fileno())
    Path(copy.name).replace(cached)

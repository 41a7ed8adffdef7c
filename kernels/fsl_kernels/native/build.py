"""Compiles the C++ source into one library for each instruction set.

The package's build hook runs this file by its path, so it imports only the standard library.
"""

import hashlib
import os
import platform
import shlex
import shutil
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

SOURCE = Path(__file__).with_name("src")
INSTALLED = Path(__file__).with_name("lib")

# Fastest first. Never -ffast-math, which drops NaN and compensated sums, nor -march=native, which ties a wheel to the
# machine that built it.
_AVX2 = ["-mavx2", "-mfma", "-mf16c"]
_X86 = {"avx512": [*_AVX2, "-mavx512f", "-mavx512vl", "-mavx512bw", "-mavx512dq"], "avx2": _AVX2}
INSTRUCTION_SETS: dict[str, list[str]] = {**(_X86 if platform.machine() == "x86_64" else {}), "portable": []}
FLAGS = ["-std=c++17", "-O3", "-ffp-contract=fast", "-fno-math-errno", "-Wall", "-Wextra"]
FLAGS += ["-shared", "-fPIC", "-fvisibility=hidden", "-pthread"]
# GCC 12 can write an array's address as an offset from null, take the store for unreachable, and drop the call to it.
FLAGS += ["-fno-delete-null-pointer-checks"]


class BuildError(RuntimeError):
    """The compiler failed."""


class NoCompilerError(BuildError):
    """There is no compiler to try."""


def file_name(instruction_set: str) -> str:
    """Return a library's name. It changes with the source and the flags, so a stale library is never found."""
    digest = hashlib.sha256(repr([sys.platform, platform.machine(), _flags(instruction_set)]).encode())
    for path in sorted([*SOURCE.glob("*.h"), *SOURCE.glob("*.cpp")]):
        digest.update(path.read_bytes())
    return f"{instruction_set}-{digest.hexdigest()[:16]}.so"


def compile_library(instruction_set: str, folder: Path) -> Path:
    """Build a library in that folder. The file appears whole or not at all, so processes may build at once."""
    command, library = _compiler(), folder / file_name(instruction_set)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        built = Path(scratch, library.name)
        command += [*_flags(instruction_set), str(SOURCE / "native.cpp"), "-o", str(built)]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            errors = [line for line in done.stderr.splitlines() if "error" in line] or [done.stderr[-300:]]
            raise BuildError(f"{command[0]} could not compile it: {errors[0].strip()}")
        built.replace(library)
    return library


def install() -> list[Path]:
    """Bring the libraries beside this file up to date, and return their paths."""
    libraries = {name: INSTALLED / file_name(name) for name in INSTRUCTION_SETS}
    if not os.environ.get("FSLFAST_CXXFLAGS"):  # a build with flags of its own leaves the usual one in place
        for stale in set(INSTALLED.glob("*.so")) - set(libraries.values()):
            stale.unlink()
    missing = [name for name, path in libraries.items() if not path.exists()]
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda name: compile_library(name, INSTALLED), missing))
    return list(libraries.values())


def _flags(instruction_set: str) -> list[str]:
    return [*FLAGS, *INSTRUCTION_SETS[instruction_set], *shlex.split(os.environ.get("FSLFAST_CXXFLAGS", ""))]


def _compiler() -> list[str]:
    if sys.platform == "win32":
        raise NoCompilerError("it needs GCC or Clang on Linux or macOS")
    command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if not shutil.which(command[0]):
        raise NoCompilerError(f"there is no C++ compiler ({command[0]} was not found). Install g++ or clang++")
    return command


if __name__ == "__main__":
    try:
        install()
    except BuildError as error:
        sys.exit(f"The native backend was not built: {error}")

"""Compiles the C++ core, once for each version of its sources, compiler and processor."""

import hashlib
import shutil
import subprocess
from functools import cache
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path

from benchmarks import stub_driver

SOURCES = Path(__file__).with_name("core")
# Without contraction and with -frounding-math, the host's float32 arithmetic is that of PTX.
ARITHMETIC = "-ffp-contract=off", "-frounding-math", "-fno-math-errno"
COMPILER = "c++", "-std=c++20", "-O2", "-ftree-vectorize", "-march=native", "-fPIC", *ARITHMETIC


@cache
def _macros() -> str:
    """Those that the compiler defines. They name its version, and the instructions of this processor."""
    return subprocess.run([*COMPILER, "-dM", "-E", "-x", "c++", "-"], input="", capture_output=True, text=True).stdout


def obstacle() -> str | None:
    """Why the executor cannot run on this machine."""
    if shutil.which("c++") is None or "__FLT16_MAX__" not in _macros():
        return "The PTX executor needs a C++20 compiler that has _Float16, such as GCC 12"
    return stub_driver.obstacle()


def _compiled(inputs: list[Path], suffix: str, *arguments: str | Path) -> Path:
    recipe = "".join([*COMPILER, _macros(), *(file.read_text() for file in inputs)])
    folder = user_cache_path("fusedact-ptx", ensure_exists=True)
    target = folder / (hashlib.sha256(recipe.encode()).hexdigest()[:16] + suffix)
    with FileLock(f"{target}.lock"):
        if not target.exists():
            subprocess.run([*COMPILER, *arguments, "-o", f"{target}.part"], check=True)
            Path(f"{target}.part").replace(target)
    return target


def library() -> Path:
    headers, sources = sorted(SOURCES.glob("*.h")), sorted(SOURCES.glob("*.cpp"))
    objects = [_compiled([source, *headers], ".o", "-c", source) for source in sources]
    return _compiled([*sources, *headers], ".so", "-shared", *objects)

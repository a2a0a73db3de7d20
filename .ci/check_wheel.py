"""The wheel must hold every source file, under the one top-level name, and run from outside the checkout."""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

sources = {*Path("fusedact").rglob("*.py"), *("fusedact" / path for path in Path("triton_kernels").glob("*.py"))}
expected = {path.as_posix() for path in sources} | {"fusedact/py.typed"}

with zipfile.ZipFile(sys.argv[1]) as wheel, tempfile.TemporaryDirectory() as folder:
    packaged = {name for name in wheel.namelist() if ".dist-info/" not in name}
    if packaged != expected:
        sys.exit(f"Missing from the wheel: {sorted(expected - packaged)}. Unexpected: {sorted(packaged - expected)}")
    wheel.extractall(folder)
    subprocess.run([sys.executable, "-m", "fusedact", "check"], cwd=folder, check=True)

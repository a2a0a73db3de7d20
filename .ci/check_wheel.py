"""The wheel must hold every source file, under the one top-level name, and run from outside the checkout."""

import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

expected = {path.as_posix() for path in Path("fusedact").rglob("*.py")} | {"fusedact/py.typed"}

with zipfile.ZipFile(sys.argv[1]) as wheel, tempfile.TemporaryDirectory() as folder:
    packaged = {name for name in wheel.namelist() if ".dist-info/" not in name}
    if packaged != expected:
        sys.exit(f"Missing from the wheel: {sorted(expected - packaged)}. Unexpected: {sorted(packaged - expected)}")
    wheel.extractall(folder)
    subprocess.run([sys.executable, "-m", "fusedact", "check"], cwd=folder, check=True)

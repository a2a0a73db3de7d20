"""The checks' verdicts, one small file each in the folder "verdicts" beside the tuning cache.

    {"kernel": [what identifies the check], "fault": null or what was wrong}

A file is named after the hash of its "kernel". One that is missing, damaged or cannot be written costs another check.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import uuid
from pathlib import Path
from typing import NamedTuple

from fusedact.policy import cache

Key = tuple[str, ...]


class Verdict(NamedTuple):
    fault: str | None


# Those of this process that could not be written.
_unwritten: dict[Path, Verdict] = {}


def lookup(key: Key) -> Verdict | None:
    path = _path(key)
    with contextlib.suppress(OSError, ValueError, RecursionError):
        match json.loads(path.read_bytes()):
            case {"kernel": [*stored], "fault": str() | None as fault} if tuple(stored) == key:
                return Verdict(fault)
    return _unwritten.get(path)


def store(key: Key, verdict: Verdict) -> None:
    """Many processes may do so at once, and readers never see half a file."""
    path = _path(key)
    draft = path.with_suffix(f".{uuid.uuid4().hex}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps({"kernel": key, "fault": verdict.fault}))
        draft.replace(path)
    except OSError:
        _unwritten[path] = verdict
        with contextlib.suppress(OSError):
            draft.unlink()


def _path(key: Key) -> Path:
    return cache.location().with_name("verdicts") / f"{hashlib.sha256(repr(key).encode()).hexdigest()}.json"

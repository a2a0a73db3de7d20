"""A file of results: every outcome on one device. benchmarks/results/ has one for each device."""

from __future__ import annotations

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path

import torch

from benchmarks.job import Job, Outcome
from benchmarks.sources import ROOT
from fusedact.bench.harness import Row

RESULTS = ROOT / "benchmarks" / "results"
EXECUTED = ROOT / "benchmarks" / "executor.json"  # what the step "executor" found
IN_A_FOLDER = "results.json"  # of an acceptance run


@dataclass
class Record:
    device: str
    architecture: str | None = None  # of a GPU
    rehearsal: bool = False
    outcomes: list[Outcome] = field(default_factory=list)  # oldest first

    @staticmethod
    def load(path: Path) -> Record:
        try:
            fields = json.loads(path.read_text())
            return Record(**fields | {"outcomes": [Outcome(**outcome) for outcome in fields["outcomes"]]})
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is not a file of results: {error!r}") from None

    def resume(self, path: Path) -> Record:
        """The record in `path`, which must be of the same device. Where there is none, this one."""
        if not path.exists():
            return self
        earlier = Record.load(path)
        if (earlier.device, earlier.rehearsal) != (self.device, self.rehearsal):
            raise ValueError(f"{path} holds another kind of run, on {earlier.device}, which this one cannot carry on")
        return earlier

    def save(self, path: Path) -> None:
        """An outcome a line, so that a new run's diff can be read."""
        head = json.dumps({"device": self.device, "architecture": self.architecture, "rehearsal": self.rehearsal})
        lines = ",\n".join(json.dumps(asdict(outcome)) for outcome in self.outcomes)
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f"{path.name}.draft")
        draft.write_text(f'{head[:-1]}, "outcomes": [\n{lines}\n]}}\n')
        draft.replace(path)

    def find(self, job: Job | Outcome) -> Outcome | None:
        key = job.step, job.name, job.facts.get("dtype")
        return next((each for each in self.outcomes if (each.step, each.name, each.facts.get("dtype")) == key), None)

    def add(self, outcome: Outcome) -> None:
        """It takes the place of any earlier outcome of the same job."""
        earlier = self.find(outcome)
        self.outcomes = [each for each in self.outcomes if each is not earlier] + [outcome]

    @property
    def rows(self) -> list[Row]:
        """What was timed, with one entry for each process."""
        return [dict(outcome.facts) for outcome in self.outcomes if "contenders" in outcome.facts]

    @property
    def file_name(self) -> str:
        return re.sub("[^a-z0-9]+", "-", self.device.lower()).strip("-") + ".json"


def load_all(folder: Path = RESULTS) -> dict[str, Record]:
    """By the stem of their files."""
    return {path.stem: Record.load(path) for path in sorted(folder.glob("*.json"))}


def architecture(device: torch.device) -> str | None:
    if device.type != "cuda":
        return None
    gpu = torch.cuda.get_device_properties(device)
    return gpu.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}"

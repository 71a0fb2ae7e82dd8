"""The report of ci/gpu.sh, as JSON and as Markdown."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

PATCHED, PROCESSES = "patched", "stock, one process per worker"
TARGET = 0.95
COLUMNS = {
    "status": "status",
    "errors": "errors",
    "uncompiled_calls": "uncompiled calls",
    "repeated_masks": "repeated masks",
    "repeated_batches": "repeated batches",
    "wrong_gradients": "wrong gradients",
    "tokens_per_second": "tokens/s",
    "seconds": "seconds",
    "note": "note",
}


@dataclass
class Report:
    folder: Path
    torch: str
    cards: list[str]  # Real ones.
    stand_in: bool
    steps: dict[str, dict[str, Any]] = field(default_factory=dict)

    def throughput_ratio(self) -> float | None:
        threads, processes = (self.steps[n].get("tokens_per_second") for n in (PATCHED, PROCESSES))
        return round(threads / processes, 3) if threads is not None and processes else None

    def complete(self) -> bool:
        return all(step["status"] != "not run" for step in self.steps.values())

    def passed(self) -> bool:
        """No patched step has a fault, and on a GPU the threads keep up with processes."""
        ours = [step["status"] for step in self.steps.values() if step["patched"]]
        fast_enough = not self.cards or (self.throughput_ratio() or 0) >= TARGET
        return fast_enough and all(status in ("ok", "skipped") for status in ours)

    def where(self) -> str:
        if self.cards:
            return f"{', '.join(self.cards)}, with Inductor in bf16"
        if self.stand_in:
            return (
                "the stand-in for CUDA, at toy size with Inductor. **There is no GPU here**, so "
                "no value was computed or compared, and the throughput says nothing about a GPU"
            )
        return (
            "simulated devices, at toy size with aot_eager. **There is no GPU here**, so "
            "nothing ran on Triton or CUDA graphs, and the throughput says nothing about a GPU"
        )

    def markdown(self) -> str:
        rows = [
            ["step", *COLUMNS.values()],
            ["---"] * (1 + len(COLUMNS)),
            *([name, *(step.get(key, "") for key in COLUMNS)] for name, step in self.steps.items()),
        ]
        ratio = self.throughput_ratio()
        verdict = "passed" if self.passed() else "failed"
        title = "GPU proof on the stand-in, not on a GPU" if self.stand_in else "GPU proof"
        return "\n".join(
            [
                f"# {title}: {verdict if self.complete() else 'not complete'}\n",
                f"torch {self.torch} on {self.where()}.\n",
                *(f"| {' | '.join(map(str, row))} |" for row in rows),
                "\nThroughput of patched threads over that of one process per worker: "
                f"{'not measured' if ratio is None else ratio}. The target on a GPU is {TARGET}.\n",
            ]
        )

    def write(self) -> None:
        summary = {
            "format": 1,
            "complete": self.complete(),
            "passed": self.complete() and self.passed(),
            "torch": self.torch,
            "simulated": not self.cards,
            "stand_in": self.stand_in,
            "cards": self.cards,
            "throughput_ratio": self.throughput_ratio(),
            "steps": self.steps,
        }
        texts = {"report.json": json.dumps(summary, indent=2) + "\n", "report.md": self.markdown()}
        for name, text in texts.items():
            partial = self.folder / f"{name}.partial"
            partial.write_text(text)
            partial.replace(self.folder / name)

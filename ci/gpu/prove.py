"""Runs the steps of ci/gpu.sh, each in a process of its own, and rewrites the report after each."""

from __future__ import annotations

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

import gpu_report

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
STAND_IN = [sys.executable, str(ROOT / "test" / "stand_in_cuda" / "stand_in_launch.py")]
GPU_SECONDS = 520  # For everything, so that the call ends within nine minutes.
NO_GPU_SLOWDOWN = 4  # Machines with no GPU are small, and are not rented by the minute.
FAULTS = ("errors", "uncompiled_calls", "repeated_masks", "repeated_batches", "wrong_gradients")

# On the command line and not in PYTHONPATH, where they would replace the environment's own.
TOOL_PATH = [str(ROOT / "build"), *map(str, sorted(HERE.glob("wheels/*.whl")))]
TOOL = [
    *(sys.executable, "-c"),
    f"import sys; sys.path[:0] = {TOOL_PATH}; from threadfix.cli import main; sys.exit(main())",
]
MACHINE = """
import json, torch, torch._dynamo
names = [torch.cuda.get_device_name(i) for i in range(torch.cuda.device_count())]
print(json.dumps({
    "torch": torch.__version__,
    "cards": [name for name in names if "stand-in" not in name],
    "has_cuda": torch.version.cuda is not None,
    "has_force_compile": hasattr(torch._dynamo.config, "force_compile_during_fx_trace"),
}))
"""


@dataclass(frozen=True)
class Step:
    name: str
    patched: bool  # Only the faults of these steps fail the proof.
    arguments: list[str]
    seconds: int
    skipped: str | None = None


def plan(machine: dict[str, Any], already_patched: bool) -> list[Step]:
    """In order of importance, in case time runs out."""
    gpu, cuda = bool(machine["cards"]), machine["has_cuda"]
    size = [f"--device={'cuda' if cuda else 'sim'}", f"--size={'card' if gpu else 'toy'}"]
    training = [str(ROOT / "benchmarks" / "training.py"), f"--seconds={10 if gpu else 1}", *size]
    features = str(HERE / "gpu_features.py")
    no_cuda = None if cuda else "needs a CUDA build of torch"
    no_stock = "this environment's torch is not stock" if already_patched else None
    no_option = None if machine["has_force_compile"] else "this release has no such option"
    forced = "stock, force_compile_during_fx_trace"
    return [
        Step(gpu_report.PATCHED, True, [*training, "threads"], 180),
        Step(gpu_report.PROCESSES, False, [*training, "processes"], 100, no_stock),
        Step("stock", False, [*training, "threads"], 80, no_stock),
        Step(forced, False, [*training, "force-compile"], 80, no_stock or no_option),
        Step("CUDA graphs", True, [features, "cuda-graphs"], 60, no_cuda),
        Step("compiled optimizer", True, [features, "optimizer"], 60, no_cuda),
        Step("GPU tests", True, [str(HERE / "gpu_tests.py")], 240),
    ]


def execute(command: list[str], log: Path, seconds: float) -> tuple[int | None, Any]:
    """The exit status, or None if time ran out, and the JSON on the last line of output."""
    with log.open("w") as errors, tempfile.TemporaryFile("w+") as output:
        process = subprocess.Popen(command, stdout=output, stderr=errors, start_new_session=True)
        try:
            status = process.wait(seconds)
        except subprocess.TimeoutExpired:
            status = None
        finally:
            # Its workers and compilers too, which would keep the card's memory.
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        output.seek(0)
        try:
            return status, json.loads(output.read().splitlines()[-1])
        except (IndexError, ValueError):
            return status, None


def run_step(step: Step, launcher: list[str], log: Path, seconds: float) -> dict[str, Any]:
    patching = [*TOOL, "run", "--venv", sys.executable, "--", "python"]
    start = time.monotonic()
    python = patching if step.patched else [sys.executable]
    status, figures = execute([*launcher, *python, *step.arguments], log, seconds)
    result = {"seconds": round(time.monotonic() - start), "log": log.name, **(figures or {})}
    if status is None:
        return {**result, "status": "timed out"}
    if status or figures is None:
        return {**result, "status": "crashed", "note": f"exit status {status}"}
    return {"status": "faults" if any(figures.get(name) for name in FAULTS) else "ok", **result}


def look_at_machine(out: Path) -> tuple[dict[str, Any], bool]:
    """What torch finds, and whether it is patched already."""
    asked = subprocess.run(
        [*TOOL, "status", "--json", sys.executable], capture_output=True, text=True
    )
    if not asked.stdout:
        sys.exit(asked.stderr.strip())
    _, machine = execute([sys.executable, "-c", MACHINE], log := out / "machine.log", 300)
    if machine is None:
        sys.exit(f"error: {sys.executable} cannot import torch and list its GPUs. See {log}.")
    return machine, json.loads(asked.stdout)["state"] != "stock"


def prove(out: Path) -> bool:
    start = time.monotonic()
    machine, already_patched = look_at_machine(out)
    allowance = 1 if machine["cards"] else NO_GPU_SLOWDOWN
    steps = plan(machine, already_patched)
    stand_in = machine["has_cuda"] and not machine["cards"]
    report = gpu_report.Report(out, machine["torch"], machine["cards"], stand_in)
    for step in steps:
        skipped = {"status": "skipped", "note": step.skipped} if step.skipped else {}
        report.steps[step.name] = {"patched": step.patched, "status": "not run", **skipped}
    report.write()
    for number, step in enumerate(steps, 1):
        left = GPU_SECONDS * allowance - (time.monotonic() - start)
        if not step.skipped and left > 0:
            print(f"Step {number} of {len(steps)}: {step.name}", file=sys.stderr, flush=True)
            seconds = min(step.seconds * allowance, left)
            launcher, log = STAND_IN if stand_in else [], out / f"step{number}.log"
            report.steps[step.name].update(run_step(step, launcher, log, seconds))
            report.write()
    print(report.markdown())
    return report.passed()


def stop(number: int, frame: object) -> NoReturn:
    sys.exit(128 + number)


def main() -> int:
    out = Path(sys.argv[1])
    try:
        out.mkdir(parents=True, exist_ok=True)
        for earlier in ("report.json", "report.md"):
            (out / earlier).unlink(missing_ok=True)
    except OSError as error:
        sys.exit(f"error: cannot write to {out}: {error.strerror}. Name another folder.")
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, stop)
    with tempfile.TemporaryDirectory(prefix="gpu-proof-", ignore_cleanup_errors=True) as scratch:
        os.environ["TMPDIR"] = scratch  # A step that is killed cannot tidy up.
        # The steps share these, so that only the first waits for Triton to compile the kernels.
        for name in ("THREADFIX_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"):
            os.environ[name] = str(Path(scratch, name.lower()))
        # Bytecode that the environment has is used, and none is added to it.
        os.environ["PYTHONDONTWRITEBYTECODE"] = "1"
        return 0 if prove(out) else 1


if __name__ == "__main__":
    sys.exit(main())

"""Chooses and seeds the devices that the examples and the benchmarks run on."""

from __future__ import annotations

import argparse
import functools
import importlib
import sys
from pathlib import Path

import torch

SIMULATOR = Path(__file__).resolve().parents[1] / "test" / "simulated_devices"


def add_device_option(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    parser.add_argument(
        "--device",
        choices=["cpu", "cuda", "sim"],
        default=default or ("cuda" if torch.cuda.is_available() else "cpu"),
        help="sim is simulated accelerators, which need g++ (default here: %(default)s)",
    )


def check_device(parser: argparse.ArgumentParser, kind: str, backend: str = "aot_eager") -> None:
    if kind == "cuda" and not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU. Use --device sim, --device cpu or the CUDA stand-in.")
    if kind == "sim" and backend == "inductor":
        parser.error("Inductor makes no code for simulated devices. Use --backend aot_eager.")


@functools.cache
def on_stand_in(device: torch.device) -> bool:
    """Whether this is the stand-in for CUDA (docs/stand-in.md), whose kernels compute nothing."""
    return device.type == "cuda" and float(torch.full((), 3.0, device=device) * 7) != 21


def describe(kind: str, devices: list[torch.device]) -> dict[str, object]:
    """For a result. On the stand-in no value is compared, so no wrong one can be counted."""
    no_values = {"stand_in": True, "mismatches": None, "wrong_gradients": None}
    stand_in = no_values if on_stand_in(devices[0]) else {}
    return {"device": kind, **stand_in}


def open_devices(kind: str, count: int, seed: int = 0) -> list[torch.device]:
    """A device for each of `count` workers, who share if there are fewer. Seeds them all."""
    if kind == "sim":
        sys.path.append(str(SIMULATOR))
        importlib.import_module("simulated_devices").register()
    torch.manual_seed(seed)
    if kind == "cpu":
        return [torch.device("cpu")] * count
    module = torch.get_device_module(kind)
    devices = [torch.device(kind, index % module.device_count()) for index in range(count)]
    # torch.manual_seed gave every device the same stream, and so the same dropout masks.
    for device in devices:
        with module.device(device):
            module.manual_seed(1000 * seed + device.index + 1)
    return devices

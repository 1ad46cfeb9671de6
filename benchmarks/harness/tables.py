"""Printing figures as Markdown, and naming the machine that gave them."""

from __future__ import annotations

import os
import platform
import statistics
from importlib.metadata import version
from pathlib import Path

import cv2

import yolo_data


def spread(values, number_format: str) -> str:
    """Give the median, followed by the lowest and the highest of several values."""
    values = list(values)
    middle = format(statistics.median(values), number_format)
    if len(values) == 1:
        return middle
    return f"{middle} ({min(values):{number_format}} to {max(values):{number_format}})"


def print_row(*cells) -> None:
    print(f"| {' | '.join(map(str, cells))} |", flush=True)


def print_heading(*titles: str) -> None:
    print_row(*titles)
    print("|---" * len(titles) + "|")


def usable_cores() -> int:
    return len(os.sched_getaffinity(0))


def hardware(device: str, *packages: str) -> str:
    cpu_info = Path("/proc/cpuinfo").read_text().splitlines()
    models = [line.split(":")[1].strip() for line in cpu_info if line.startswith("model name")]
    parts = [f"{usable_cores()} cores of {models[0] if models else platform.machine()}"]
    if device != "cpu":
        import torch

        parts.append(torch.cuda.get_device_name(device))
    parts += [f"yolo_data {yolo_data.__version__}", f"Python {platform.python_version()}"]
    parts.append(f"OpenCV {cv2.__version__}")
    return ", ".join(parts + [f"{name} {version(name)}" for name in ("torch", "numba", *packages)])

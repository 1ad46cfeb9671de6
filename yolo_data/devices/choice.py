"""Choosing a device, and saying why a GPU cannot do a step."""

from __future__ import annotations

import os
import re
import shutil
import sys
from typing import NamedTuple

import torch

from yolo_data.errors import DataError, warn
from yolo_data.support.wording import counted, quoted

_OLDEST_GPU = (7, 5)  # The T4. The kernels are compiled for it in tests, and CUDA 13 has no older.
_CODEC_EXTRAS = {"12": "gpu-cu12", "13": "gpu"}  # By the major version of CUDA.
_FOLDERS = re.compile(r"(?<![:/])(?:/[^\s/'\"]+)+/")


def chosen_device(device: str | torch.device) -> torch.device:
    """Return a device that exists, with its number if it is a GPU."""
    if device == "auto":
        return _best_device()
    try:
        parsed = torch.device(device)
    except (RuntimeError, TypeError):
        parsed = None
    if parsed is None or parsed.type not in ("cpu", "cuda", "mps"):
        raise DataError(
            f"device must be 'auto', 'cpu', 'cuda', 'cuda:N' or 'mps', not {quoted(device)}."
        )
    if parsed.type == "cpu":
        return torch.device("cpu")
    if parsed.type == "mps":
        count = int(torch.backends.mps.is_available())
    else:
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if (parsed.index or 0) >= count:
        found = f"only {counted(count, 'GPU')}" if count else "no such GPU"
        raise DataError(
            f"Cannot use the device '{device}', since torch finds {found}. Use 'cpu' or 'auto'."
        )
    current = torch.cuda.current_device() if parsed.type == "cuda" else 0
    return torch.device(parsed.type, current if parsed.index is None else parsed.index)


def _best_device() -> torch.device:
    if not torch.cuda.is_available():
        return torch.device("cpu")
    try:  # Torch also finds a card that it has no kernels for, or that another process has taken.
        return torch.ones(1, device="cuda").device
    except RuntimeError as error:
        warn(f"Batches stay on the CPU, since torch cannot use the GPU: {gist_of(error)}")
        return torch.device("cpu")


class Fallback(NamedTuple):
    """Why a step runs on the CPU and not on a GPU, and what would change that."""

    reason: str  # Completes "..., since".
    remedy: str = ""  # A sentence. It is empty if only other hardware helps.

    def explained(self, outcome: str) -> str:
        return f"{outcome}, since {self.reason}. {self.remedy}".rstrip()


def why_no_gpu() -> Fallback:
    """Say why a loader is on the CPU."""
    if torch.cuda.is_available():
        return Fallback("the device is the CPU")
    if torch.backends.mps.is_available():
        return Fallback("the GPU kernel needs CUDA", "device='mps' copies batches to Apple's GPU.")
    if not shutil.which("nvidia-smi"):
        return Fallback("this machine has no NVIDIA GPU with a driver")
    if torch.version.cuda is None:
        return Fallback("this build of torch has no CUDA", "Install a build of torch with CUDA.")
    return Fallback(
        f"torch, built for CUDA {torch.version.cuda}, finds no GPU",
        "Check CUDA_VISIBLE_DEVICES, and that nvidia-smi shows that CUDA version or a later one.",
    )


def why_no_kernel(device: torch.device) -> Fallback | None:
    """Say why Triton kernels cannot run on a GPU, as far as that shows without compiling one."""
    if device.type != "cuda":
        return Fallback(f"the GPU kernel needs CUDA, and the device is {device.type}")
    capability = torch.cuda.get_device_capability(device)
    if capability < _OLDEST_GPU:
        have, need = (".".join(map(str, pair)) for pair in (capability, _OLDEST_GPU))
        return Fallback(f"the GPU has compute capability {have}, and the kernel needs {need}")
    if not has_triton():
        return Fallback("Triton 3 is not installed", "It comes with torch 2.4 and later on Linux.")
    import triton

    try:  # This builds Triton's driver.
        with torch.cuda.device(device):
            triton.runtime.driver.active.get_current_target()
    except Exception as error:
        return Fallback(
            f"Triton does not start ({gist_of(error)})",
            "It needs a C compiler and Python's headers, as in: apt install gcc python3-dev",
        )
    return None


def has_triton() -> bool:
    try:
        import triton
    except ImportError:
        return False
    return int(triton.__version__.split(".")[0]) >= 3


def codec_remedy() -> str:
    """Name the extra with nvImageCodec for torch's CUDA, which the driver is known to support."""
    major = (torch.version.cuda or "").partition(".")[0]
    if not major or sys.platform != "linux":  # Torch for AMD's GPUs has no version of CUDA.
        return ""
    if major not in _CODEC_EXTRAS or not (3, 9) <= sys.version_info < (3, 15):
        return "It needs Python 3.9 to 3.14, and a build of torch for CUDA 12 or 13."
    extra = _CODEC_EXTRAS[major]
    return f"Keep no other build of nvImageCodec, and run: pip install 'yolo_data[{extra}]'"


def gist_of(error: BaseException) -> str:
    """Return one line of an error, since those of compilers and CUDA run to pages.

    It leaves out the folders of any path, which would put the user's name into a bug report.
    """
    while error.__cause__:  # Triton raises again for each function that leads to a faulty line.
        error = error.__cause__
    message = getattr(error, "error_message", None) or str(error)  # Triton's has no source code.
    line = message.strip().partition("\n")[0]
    home = os.path.expanduser("~").rstrip("/")
    if home:
        line = re.sub(rf"{re.escape(home)}\b", "~", line)
    return _FOLDERS.sub("/.../", line)[:200] or type(error).__name__

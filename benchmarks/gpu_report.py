"""Run the GPU tests and then every GPU benchmark, and write one report. `make gpu` runs this.

It ends within eight minutes, fits a 16 GB card and uses no network. A step that fails or runs out
of time is reported, and the next one goes on.
"""

from __future__ import annotations

import argparse
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import torch
from harness.tables import hardware, usable_cores

from yolo_data.synthetic import synthetic_dataset

ROOT = Path(__file__).parent.parent
_LINES_OF_ERRORS = 30


class Step(NamedTuple):
    title: str
    seconds: float  # It may also use what earlier steps have left over.
    arguments: list  # Of Python.


class Outcome(NamedTuple):
    step: Step
    verdict: str
    seconds: float
    text: str


def steps_for(data, device, is_brief):
    """A brief run is too small for its figures to mean anything. It shows that every step works."""

    def benchmark(name, options, sizes="", source=data):
        words = f"{options} {'--tiny' if is_brief else sizes}".split()
        return [f"benchmarks/{name}.py", source, "--device", device, *words]

    cores = usable_cores()
    tests = ["tests/devices/test_cuda.py", "-k", "auto"] if is_brief else ["-n", min(cores, 4)]
    parts = "--only kernel_alone four_cores device_cache"
    training = "--files 6400 --batch-size 32 --epochs 2"
    versus = f"--only train --trials 1 --peer-workers {max(cores - 2, 1)}"
    masks = "--only four_cores --task segment --copy-paste 0.5"
    shapes = str(synthetic_dataset(128, "segment"))  # The given data may have only boxes.
    many = "--files 12800"
    return [
        Step("Tests", 135, ["-m", "pytest", "-m", "gpu", "-p", "no:cacheprovider", *tests]),
        Step("Doctor", 25, ["-m", "yolo_data", "doctor", data, "--device", device]),
        Step("The loader alone", 55, benchmark("stages", parts, many)),
        Step("Masks and copy-paste", 30, benchmark("stages", masks, many, shapes)),
        Step("The GIL", 30, benchmark("gil_time", "", "--trials 3 --seconds 1.5")),
        Step("A training epoch", 105, benchmark("training_epoch", "", training)),
        Step("Beside Ultralytics", 85, benchmark("versus_ultralytics", versus)),
    ]


def run(step, seconds):
    start = time.monotonic()
    # Its own temporary folder, since a step that is killed leaves its copy of the dataset behind.
    with tempfile.TemporaryDirectory() as scratch:
        output, errors = Path(scratch, "output"), Path(scratch, "errors")
        with output.open("w") as output_file, errors.open("w") as error_file:
            process = subprocess.Popen(
                [sys.executable, "-u", *map(str, step.arguments)],
                cwd=ROOT,
                env={**os.environ, "TMPDIR": scratch},
                stdin=subprocess.DEVNULL,
                stdout=output_file,
                stderr=error_file,
                start_new_session=True,
            )
        try:
            verdict = "failed" if process.wait(seconds) else "passed"
        except subprocess.TimeoutExpired:
            verdict = "ran out of time"
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)  # Its workers too, which hold GPU memory.
            process.wait()
        lines = errors.read_text(errors="replace").splitlines()
        if verdict == "passed":  # A fallback to the host would change what the figures mean.
            lines = [line for line in lines if "DataWarning" in line]
        text = "\n".join([output.read_text(errors="replace"), *lines[-_LINES_OF_ERRORS:]])
    return Outcome(step, verdict, time.monotonic() - start, text.strip())


def run_all(steps, heading, report):
    """Write the report after each step, so that it holds what is known whenever the run ends."""
    outcomes, deadline = [], time.monotonic()
    report.parent.mkdir(parents=True, exist_ok=True)
    for step in steps:
        deadline += step.seconds
        outcomes.append(run(step, max(deadline - time.monotonic(), 0)))
        print(f"{step.title}: {outcomes[-1].verdict}, {outcomes[-1].seconds:.0f} s", flush=True)
        report.write_text("\n\n".join(["# GPU report", heading, *map(section, outcomes)]) + "\n")
    return all(outcome.verdict == "passed" for outcome in outcomes)


def section(outcome):
    title = f"## {outcome.step.title}: {outcome.verdict}, {outcome.seconds:.0f} s"
    command = " ".join(map(str, ["python", *outcome.step.arguments]))
    return f"{title}\n\n````\n$ {command}\n{outcome.text}\n````"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", nargs="?", help="a dataset of photographs; default: synthetic")
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--out", type=Path, default=ROOT / "build/gpu-report.md")
    parser.add_argument("--brief", action="store_true", help="only show that every step works")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        sys.exit("Torch finds no GPU. To see why, run: yolo-data doctor")
    data = os.path.abspath(arguments.data or synthetic_dataset(128))
    heading = (
        f"{hardware(arguments.device, 'triton')}. The data is {arguments.data or 'synthetic'}."
    )
    if arguments.brief:
        heading += " This is a brief run, so its figures mean nothing."
    steps = steps_for(data, arguments.device, arguments.brief)
    has_passed = run_all(steps, heading, arguments.out)
    print(f"Report: {arguments.out}")
    sys.exit(0 if has_passed else 1)


if __name__ == "__main__":
    main()

"""Time every feature through the interface that users call, beside a peer or a floor.

A floor is the least that the same work can cost: reading and decoding the files, or plain numpy
and OpenCV. The gap is our time as a multiple of the other's, so under 1 we are the faster one.

    python benchmarks/interfaces.py path/to/coco128
    python benchmarks/interfaces.py path/to/coco128 --cases 'loader/*' '*masks*'
"""

from __future__ import annotations

import statistics
import warnings
from contextlib import ExitStack
from fnmatch import fnmatch

from cases import batch, commands, dataset, index, loader, multimodal, remote, trainers, transforms
from cases.bench import Bench, Comparison
from harness.options import Parser
from harness.tables import print_heading, print_row, spread
from harness.timing import in_turns, ratios

from yolo_data import DataWarning

# The last two import Ultralytics, which turns off the threads of OpenCV and of child processes.
GROUPS = (commands, index, loader, batch, transforms, remote, multimodal, dataset, trainers)
CASES = {name: case for group in GROUPS for name, case in group.CASES.items()}


def figure(rates: list[float], unit: str) -> str:
    rate = statistics.median(rates)
    value = 1000 / rate if unit == "ms" else rate
    return f"{value:,.0f} {unit}" if value >= 100 else f"{value:.3g} {unit}"


def print_case(name: str, comparison: Comparison, trials: int) -> None:
    sides = {"ours": comparison.ours, "other": comparison.other}
    ours, other = in_turns(sides, 1 if comparison.is_slow else trials).values()
    beside = comparison.other_name, figure(other, comparison.unit)
    gap = spread(ratios(other, ours), ".1f")
    print_row(f"`{name}`", comparison.work, figure(ours, comparison.unit), *beside, gap)


def main() -> None:
    parser = Parser(__doc__, files=256, trials=3, epochs=2, seconds=0.2, batch_size=16)
    parser.option("cases", ["*"], "patterns of their names", type=str, nargs="+")
    parser.add_argument("--list", action="store_true", help="only print the names")
    parser.if_tiny(files=8)
    warnings.simplefilter("ignore", DataWarning)  # Some inputs are awkward on purpose.
    with parser.running("ultralytics", "torchvision", "pillow") as options:
        names = [name for name in CASES if any(fnmatch(name, each) for each in options.cases)]
        if not names:
            parser.error("No case has such a name. --list prints them all.")
        if options.list:
            print("\n".join(names))
            return
        print_heading("Case", "Work", "yolo_data", "Beside", "Its figure", "Gap")
        for name in names:
            with ExitStack() as stack:
                if comparison := CASES[name](Bench(options, stack)):
                    print_case(name, comparison, options.trials)


if __name__ == "__main__":
    main()

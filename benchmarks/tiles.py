"""Time the tiles of large images beside ordinary photographs, and tile one huge image.

The large images are collages of the dataset's photographs at their own resolution.
"""

from __future__ import annotations

from harness import contenders
from harness.contenders import UNCACHED, Trial, print_pair, run_in_turns, run_trial
from harness.inputs import collages, copied_dataset
from harness.options import Parser
from harness.tables import print_heading, print_row

TILED = {**UNCACHED, "dataset.tile_size": 640}


def trial_of(copy, keys, options) -> Trial:
    return Trial(contenders.ours, copy, keys, device=options.device, seconds=options.seconds)


def mean_megabytes(copy) -> float:
    return sum(path.stat().st_size for path in copy.images) / copy.files / 1e6


def rate(options) -> None:
    width, height = options.large_size
    large = collages(options.data, options.scratch / "large", options.large_files, width, height)
    plain = copied_dataset(options.data, options.scratch / "plain", options.files)
    trials = {
        f"Tiles of {width}x{height} JPEGs": trial_of(large, TILED, options),
        "Ordinary photographs": trial_of(plain, UNCACHED, options),
    }
    print_pair(run_in_turns(trials, options.trials))
    print(f"A large file has {mean_megabytes(large):.1f} MB.\n")


def huge(options) -> None:
    print_heading("Format", "File, MB", "Tiles/s", "First batch, s", "Peak MB with the imports")
    for suffix in options.formats:
        side = options.huge_side
        copy = collages(options.data, options.scratch / suffix, 1, side, side, f".{suffix}")
        run = run_trial(trial_of(copy, TILED, options))
        cells = f"{run.rate:.0f}", f"{run.first_batch_seconds:.1f}", f"{run.peak_resident_mb:,.0f}"
        print_row(suffix, f"{mean_megabytes(copy):.0f}", *cells)


def main() -> None:
    parts = {"rate": rate, "huge": huge}
    parser = Parser(__doc__, parts, device="cpu", files=1024, trials=5, seconds=3.0)
    parser.option("large_files", 32, "how many large images to make", tiny=2)
    parser.option("large_size", [6000, 4000], "their size", tiny=[1500, 1000], type=int, nargs=2)
    parser.option("huge_side", 20_000, "of the one huge image", tiny=1500)
    parser.option("formats", ["jpg", "png", "tif"], "of that", tiny=["png"], type=str, nargs="+")
    with parser.running() as options:
        for name in options.only:
            parts[name](options)


if __name__ == "__main__":
    main()

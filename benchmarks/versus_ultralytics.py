"""Run yolo_data, Ultralytics and the decoder alone in turn, on the same files, recipe and cores.

The first table is the one that begins docs/performance.md, and that chart.py draws.
"""

from __future__ import annotations

from typing import NamedTuple

from harness import contenders
from harness.contenders import UNCACHED, Trial, fastest, print_costs, rates, run_in_turns, task_keys
from harness.inputs import copied_dataset, resized_to
from harness.options import Parser
from harness.tables import print_heading, print_row, spread, usable_cores
from harness.timing import ratios

PEER_DEFAULT_WORKERS = 8  # It starts no more than there are cores.
GPU_FILES = 12_800


class Case(NamedTuple):
    title: str
    our_keys: dict
    peer_settings: dict
    mode: str = "train"
    photo_wh: tuple[int, int] | None = None  # The copies are resized to this.
    share_of_files: float = 1.0

    @property
    def is_from_jpeg(self) -> bool:
        return UNCACHED.items() <= self.our_keys.items()


CASES = {
    "train": Case("Training, from JPEG", UNCACHED, {}),
    "test": Case("Test mode, from JPEG", UNCACHED, {}, mode="test"),
    "ram": Case(
        "Training, both cached in RAM", {"dataset.train.cache_data": "ram"}, {"cache": "ram"}
    ),
    "defaults": Case("Training, default settings", {}, {}),
    "mixup": Case("Training, mixup 0.5", {**UNCACHED, "dataset.train.mixup": 0.5}, {"mixup": 0.5}),
    "large": Case(
        "Training, 4000x3000 JPEGs", UNCACHED, {}, photo_wh=(4000, 3000), share_of_files=0.375
    ),
}
GPU_CASES = {  # Ultralytics has no cache on a GPU.
    "device": Case(
        "Training, cached on the GPU", {"dataset.train.cache_data": "device"}, {"cache": "ram"}
    ),
}


def peer_worker_counts(name: str, options) -> list[int]:
    if name == "defaults":
        return [PEER_DEFAULT_WORKERS]
    if options.peer_workers:
        return [options.peer_workers]
    cores = usable_cores()
    return sorted({cores // 2, cores * 3 // 4, cores - 1, cores} - {0})


def measure(name: str, case: Case, options) -> dict:
    copy = copied_dataset(
        options.data,
        options.scratch / name,
        round(options.files * case.share_of_files),
        options.task,
        rewrite=resized_to(*case.photo_wh) if case.photo_wh else None,
    )
    ours = Trial(
        contenders.ours,
        copy,
        {**case.our_keys, **task_keys(options)},
        case.mode,
        options.device,
        options.batch_size,
        epochs=options.epochs,
        seconds=options.seconds,
    )
    peer = ours._replace(
        contender=contenders.ultralytics,
        settings={**case.peer_settings, "task": options.task, "copy_paste": options.copy_paste},
    )
    peer = fastest([peer._replace(workers=count) for count in peer_worker_counts(name, options)])
    trials = {"yolo_data": ours, f"Ultralytics, workers={peer.workers}": peer}
    if case.is_from_jpeg and options.device == "cpu":
        # It runs right before us, since the machine's speed drifts.
        trials = {"The decoder": ours._replace(contender=contenders.decoder), **trials}
    return run_in_turns(trials, options.trials)


def print_rates(title: str, runs_by_name: dict) -> None:
    *_, ours, peer = map(rates, runs_by_name.values())
    cells = [spread(ours, ",.0f"), spread(peer, ",.0f"), spread(ratios(ours, peer), ".1f")]
    if decoder := rates(runs_by_name.get("The decoder", [])):
        cells += [spread(decoder, ",.0f"), spread(ratios(ours, decoder), ".0%")]
    else:
        cells += ["", ""]
    print_row(title, *cells)


def main() -> None:
    cases = {**CASES, **GPU_CASES}
    parser = Parser(__doc__, cases, device="cpu", trials=5, epochs=1, seconds=3.0, batch_size=16)
    parser.task_options()
    parser.option("files", 0, f"0 is 1,024 on a CPU and {GPU_FILES:,} on a GPU", tiny=32)
    parser.option("peer_workers", 0, "0 finds the count that suits Ultralytics best", tiny=1)
    parser.set_defaults(only=list(CASES))
    parser.if_tiny(only=["train"])
    with parser.running("ultralytics", "simplejpeg") as options:
        options.files = options.files or (1024 if options.device == "cpu" else GPU_FILES)
        print(f"{options.files:,} files, {options.task}, copy-paste {options.copy_paste}.\n")
        rate_titles = ("yolo_data, images/s", "Ultralytics, images/s", "Ratio")
        print_heading("Work", *rate_titles, "The decoder, images/s", "Share of the decoder")
        costs = {}
        for name in options.only:
            case = cases[name]
            runs_by_name = measure(name, case, options)
            print_rates(case.title, runs_by_name)
            runs_by_name.pop("The decoder", None)
            costs.update({f"{case.title}: {who}": runs for who, runs in runs_by_name.items()})
    print()
    print_costs(costs)


if __name__ == "__main__":
    main()

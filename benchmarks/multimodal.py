"""The multimodal encoders and collates against their test oracles, and memory against store size.

    python benchmarks/multimodal.py

It uses one core, and processor time. The copy is a plain one of the result's bytes into new memory,
which no collate can beat by much. interfaces.py times the whole pipelines.
"""

from __future__ import annotations

import os
import statistics
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import psutil
import torch
from harness.options import Parser
from harness.tables import print_heading, print_row, spread
from harness.timing import in_new_process, in_turns, ratios, timed

from yolo_data import load_config
from yolo_data import multimodal as mm
from yolo_data.multimodal import synthetic

sys.path.insert(0, str(Path(__file__).parent.parent))
from tests.multimodal import helpers, oracles

_BATCH = 32


def dialog_cases(rng):
    """Yield a name, our call and the oracle's, at the sizes of VisDial."""
    utterances = [rng.integers(1000, 30000, rng.integers(3, 12)).tolist() for _ in range(21)]
    given = utterances, 1, 101, 102, 103, 256, 25, 0.1
    ours = partial(mm.encode_input_with_mask, *given, rng=rng)
    yield "encode_input_with_mask", ours, partial(oracles.encode_tokens, *given, rng)

    features, boxes, target = (rng.random((37, width), np.float32) for width in (2048, 5, 1601))
    given = features, 37, boxes, target, 37, 0.15
    ours = partial(mm.encode_image_input, *given, rng=rng)
    yield "encode_image_input", ours, partial(oracles.encode_image, *given, rng)

    pairs = rng.integers(0, 9, (16, 2))  # A parse of eight tokens, and their edges to the hub.
    attributes = np.eye(48, dtype=np.float32)[rng.integers(0, 47, 16)]
    given = pairs, attributes, torch.full((1, 256), -1), (40, 48), 0.4, 10
    ours = partial(mm.question_edge_masking, *given, rng=rng)
    yield "question_edge_masking", ours, partial(oracles.mask_edges, *given, rng)

    lengths = torch.from_numpy(rng.integers(20, 256, _BATCH))
    ours = partial(mm.sequence_mask, lengths, 256)
    yield "sequence_mask", ours, partial(oracles.length_masks, lengths, 256)

    graphs = torch.arange(_BATCH).repeat_interleave(torch.from_numpy(rng.integers(4, 37, _BATCH)))
    given = torch.rand(len(graphs), 768), graphs
    yield "to_data_list", partial(mm.to_data_list, *given), partial(oracles.graph_list, *given)
    ours = partial(mm.to_dense_batch, *given, batch_size=_BATCH, max_nodes=37)
    yield "to_dense_batch", ours, partial(oracles.dense_graphs, *given, _BATCH, 37)


def collate_cases(rng):
    sizes = (7, 33), (10, 101), (2048, 1601), 0.15
    for collate, has_text, has_labels in helpers.COLLATES.values():
        items = [helpers.region_item(rng, has_text, has_labels, *sizes) for _ in range(_BATCH)]
        fixed = {"max_regions": 100, "max_masked": 40, "batch_size": _BATCH}
        for limits in ({}, {**fixed, "max_txt_len": 62} if has_text else fixed):
            plain = partial(oracles.collate_regions, items, has_text, has_labels, **limits)
            name = f"{collate.__name__}, fixed" if limits else collate.__name__
            yield name, partial(collate, items, **limits), plain

    for name, row in {"tokens": (), "edges": (2,), "features": (2048,)}.items():
        items = [torch.rand(int(rng.integers(10, 101)), *row) for _ in range(_BATCH)]
        ours = partial(mm.VarLengthCollate(max_shape=(100,)), items)
        yield f"VarLengthCollate, {name}", ours, partial(oracles.padded, items, 0, (100,))

    picture = helpers.encoded(rng.integers(0, 256, (32, 32, 3), np.uint8))
    mapper = helpers.caption_mapper([picture], side=224, max_token_num=77)
    counts = rng.integers(1, 6, _BATCH)
    items = [mapper({"captions": ["a dog"] * count, "arr_id": 0, "cur_id": 0}) for count in counts]
    yield "vlp_collate", partial(mm.vlp_collate, items), partial(oracles.collate_captions, items)


def arrays_in(result):
    if isinstance(result, (torch.Tensor, np.ndarray)):
        return [np.asarray(result)]
    parts = result.values() if isinstance(result, dict) else result
    is_nested = isinstance(result, (dict, list, tuple))
    return [array for part in parts for array in arrays_in(part)] if is_nested else []


def compare(name, ours, plain, options):
    def microseconds(function):
        return 1000 * timed(function, options.seconds).processor_ms

    arrays = arrays_in(ours())
    plain()
    functions = {"ours": ours, "loop": plain, "copy": lambda: [array.copy() for array in arrays]}
    runs = {who: partial(microseconds, function) for who, function in functions.items()}
    our_us, loop_us, copy_us = in_turns(runs, options.trials).values()
    comparisons = spread(ratios(loop_us, our_us), ".1f"), spread(ratios(our_us, copy_us), ".1f")
    print_row(f"`{name}`", f"{statistics.median(our_us):,.0f}", *comparisons)


def private_mb():
    """A store's mapped pages count as resident too, but they are the system's to take back."""
    memory = psutil.Process().memory_info()
    return (memory.rss - memory.shared) / 1e6


def peak_of_an_epoch(features):
    torch.set_num_threads(1)
    cfg = load_config("multimodal-mrc-image.yaml")
    before = private_mb()
    loader = mm.BatchLoader(*mm.open_pipeline(cfg, features), batch_size=8)
    return max(private_mb() for _ in loader) - before


def memory_by_store_size(image_counts):
    print_heading("Images", "The store, MB", "Private MB over an epoch of `mrc-image`")
    for count in image_counts:
        with tempfile.TemporaryDirectory() as scratch:
            synthetic.write_regions(Path(scratch), synthetic.Size(images=count))
            features = Path(scratch, "features")
            size = sum(file.stat().st_blocks for file in features.rglob("*.mdb")) * 512 / 1e6
            peak = in_new_process(peak_of_an_epoch, features)
        print_row(count, f"{size:.0f}", f"{peak:.0f}")


def main():
    parser = Parser(__doc__, takes_data=False, trials=7, seconds=0.05)
    parser.option("images", [256, 2048], "the sizes of stores", tiny=[8], type=int, nargs="*")
    os.sched_setaffinity(0, [max(os.sched_getaffinity(0))])
    torch.set_num_threads(1)
    with parser.running("numpy") as options:
        titles = "Times as fast as the loop", "Time as a multiple of the copy"
        print_heading("Step", "Microseconds", *titles)
        rng = np.random.default_rng(0)
        for cases in (dialog_cases, collate_cases):
            for case in cases(rng):
                compare(*case, options)
        print()
        memory_by_store_size(options.images)


if __name__ == "__main__":
    main()

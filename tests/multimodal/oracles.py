"""The encoders and collates as plain loops, a token, region, edge or sample at a time."""

import numpy as np
import torch


def _row(values, width, fill=0):
    return torch.tensor([values + [fill] * (width - len(values))])


def encode_tokens(utterances, segment, cls, sep, mask, max_seq_len, max_sep_len, mask_prob, rng):
    tokens, segments, masked, seps, spans = [cls], [segment], [-1], [], []
    rng.random()  # The encoder draws for every place, CLS and SEP too.
    for utterance in utterances:
        spans.append((len(tokens), len(tokens) + len(utterance)))
        for token in utterance:
            is_masked = rng.random() < mask_prob
            tokens.append(mask if is_masked else token)
            masked.append(token if is_masked else -1)
            segments.append(segment)
        rng.random()
        seps.append(len(tokens))
        tokens.append(sep), masked.append(-1), segments.append(segment)
        segment = 1 - segment
    return (
        _row(tokens, max_seq_len),
        _row(segments, max_seq_len),
        _row(seps, max_sep_len),
        _row(masked, max_seq_len, -1),
        _row([1] * len(tokens), max_seq_len),
        *spans[-2],
    )


def encode_image(features, num_boxes, boxes, target, max_regions, mask_prob, rng):
    outputs = [torch.zeros(max_regions, array.shape[1]) for array in (features, boxes, target)]
    is_real, labels = torch.zeros(max_regions), torch.full((max_regions,), -1)
    count = min(num_boxes, max_regions)
    for row in range(count):
        for output, array in zip(outputs, (features, boxes, target)):
            output[row] = torch.from_numpy(array[row])
        is_real[row], draw = 1, rng.random()
        if draw < mask_prob:
            labels[row] = 1
            if draw / mask_prob < 0.9:
                outputs[0][row] = 0
    if count > 1:
        labels[int(rng.integers(1, count))] = 1
    labels[0] = 0
    return outputs[0], outputs[1], is_real, outputs[2], labels


def mask_edges(pairs, attributes, mask, limits, mask_prob, max_len, rng):
    start, end = limits
    eligible = []
    for edge, pair in enumerate(pairs):
        if not any(start + node < end and mask[0, start + node] > -1 for node in pair):
            eligible.append(edge)
    chosen = [edge for edge in eligible if rng.random() < mask_prob][:max_len] or eligible[:1]
    attributes, entries = attributes.copy(), []
    for edge in chosen:
        entries.append((int(attributes[edge].argmax()), *pairs[edge]))
        attributes[edge] = 0
        attributes[edge, -1] = 1
    last = entries[-1][1:] if entries else (0, end - start)
    entries += [(-1, *last)] * (max_len - len(entries))
    labels, firsts, seconds = map(list, zip(*entries))
    places = [node + start for node in firsts], [node + start for node in seconds]
    return (attributes, labels, firsts, seconds, *places)


def length_masks(lengths, width):
    masks = torch.zeros(len(lengths), width, dtype=torch.bool)
    for sample, length in enumerate(lengths):
        masks[sample, :length] = True
    return masks


def graph_list(feats, batch_idx):
    groups = [[] for _ in range(int(batch_idx.max()) + 1)]
    for row, graph in zip(feats, batch_idx.tolist()):
        if graph >= 0:
            groups[graph].append(row)
    return [torch.stack(rows) if rows else feats[:0] for rows in groups]


def dense_graphs(feats, batch_idx, batch_size, max_nodes):
    graphs = graph_list(feats, batch_idx)[:batch_size]
    return padded(graphs, 0, (max_nodes,), batch_size)


def padded(tensors, fill=0, limits=(), batch_size=None):
    """Return the batch, and the mask over the limited dimensions."""
    largest = [max(sizes) for sizes in zip(*(tensor.shape for tensor in tensors))]
    shape = (batch_size or len(tensors), *limits, *largest[len(limits) :])
    batch = torch.full(shape, fill, dtype=tensors[0].dtype)
    valid = torch.zeros(shape[: 1 + len(limits)], dtype=torch.bool)
    for sample, tensor in enumerate(tensors):
        kept = tuple(slice(min(size, room)) for size, room in zip(tensor.shape, shape[1:]))
        batch[(sample, *kept)] = tensor[kept]
        if limits:
            valid[(sample, *kept[: len(limits)])] = True
    return batch, valid


def _cut_sample(item, has_text, has_labels, max_txt_len, max_regions, max_masked):
    ids = item[0] if has_text else torch.zeros(0, dtype=torch.int64)
    features, positions, *rest = item[has_text:]
    mask = item[-2] if has_text else item[-1]
    kept_ids = ids
    if max_txt_len and len(ids) > max_txt_len:
        kept_ids = torch.cat([ids[: max_txt_len - 1], ids[-1:]])
    count = min(len(features), max_regions or len(features))
    wanted = mask.nonzero().flatten().tolist()
    masked = [region for region in wanted if region < count][:max_masked]
    dropped = [len(ids) - len(kept_ids), len(features) - count, len(wanted) - len(masked)]
    targets = (rest[0] if has_labels else features)[masked]
    return kept_ids, features[:count], positions[:count], masked, targets, dropped


def collate_regions(
    items,
    has_text,
    has_labels,
    max_txt_len=None,
    max_regions=None,
    max_masked=None,
    batch_size=None,
    overflow="error",
):
    limits = max_txt_len, max_regions, max_masked
    samples = [_cut_sample(item, has_text, has_labels, *limits) for item in items]
    size, first = batch_size or len(items), samples[0]
    tokens = max_txt_len or max(len(sample[0]) for sample in samples)
    regions = max_regions or max(len(sample[1]) for sample in samples)
    joined = max(len(sample[0]) + len(sample[1]) for sample in samples)
    joined = tokens + regions if max_txt_len or max_regions else joined
    slots = max_masked or 0
    batch = {
        "input_ids": torch.zeros(size, tokens, dtype=torch.int64),
        "position_ids": torch.arange(tokens).repeat(size if any(limits) or batch_size else 1, 1),
        "gather_index": torch.arange(joined).repeat(size, 1),
        "img_feat": torch.zeros(size, regions, first[1].shape[1]),
        "img_pos_feat": torch.zeros(size, regions, 7),
        "attn_masks": torch.zeros(size, joined, dtype=torch.int64),
        "img_masks": torch.zeros(size, regions, dtype=torch.bool),
        "img_mask_tgt": torch.zeros(size, joined, dtype=torch.bool),
        "target_index": torch.zeros(size, slots, dtype=torch.int64),
        "target_valid": torch.zeros(size, slots, dtype=torch.bool),
        "sample_valid": torch.arange(size) < len(items),
        "num_dropped": torch.zeros(size, 3, dtype=torch.int64),
    }
    batch["attn_masks"][len(items) :, 0] = 1
    for number, (ids, features, positions, masked, _, dropped) in enumerate(samples):
        t, n = len(ids), len(features)
        batch["input_ids"][number, :t] = ids
        batch["gather_index"][number, t : t + n] = torch.arange(tokens, tokens + n)
        batch["img_feat"][number, :n], batch["img_pos_feat"][number, :n] = features, positions
        batch["attn_masks"][number, : t + n] = 1
        batch["num_dropped"][number] = torch.tensor(dropped)
        for slot, region in enumerate(masked):
            batch["img_feat"][number, region] = 0
            batch["img_masks"][number, region] = batch["img_mask_tgt"][number, t + region] = True
            if max_masked:
                batch["target_index"][number, slot] = t + region
                batch["target_valid"][number, slot] = True
    targets = [sample[4] for sample in samples]
    targets = padded(targets, 0, (max_masked,), size)[0] if max_masked else torch.cat(targets)
    batch["label_targets" if has_labels else "feat_targets"] = targets
    absent = (
        ["input_ids", "position_ids", "gather_index"] * (not has_text)
        + ["target_index", "target_valid"] * (not max_masked)
        + ["sample_valid"] * (not batch_size)
        + ["num_dropped"] * (overflow == "error")
    )
    return {key: value for key, value in batch.items() if key not in absent}


def collate_captions(items, batch_size=None):
    batch = {"image": padded([item["image"] for item in items], batch_size=batch_size)[0]}
    rows = (max(len(item["captions"]) for item in items),)
    for key in ("input_ids", "attention_mask"):
        tokens = [item["tokens"][key] for item in items]
        batch[key], batch["caption_valid"] = padded(tokens, 0, rows, batch_size)
    if batch_size:
        batch["sample_valid"] = torch.arange(batch_size) < len(items)
    others = [{key: item[key] for key in item if key not in ("image", "tokens")} for item in items]
    return {**batch, "meta": others}


def bilinear(pixels, side):
    """Resize (H, W, C) floats, with pixel centres at halves and no antialiasing."""
    for axis in (0, 1):
        size = pixels.shape[axis]
        places = (np.arange(side) + 0.5) * size / side - 0.5
        pixels = np.apply_along_axis(
            lambda line, at: np.interp(at, np.arange(len(line)), line), axis, pixels, places
        )
    return pixels

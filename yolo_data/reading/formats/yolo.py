"""YOLO's format: a text file for each image, with a row of numbers for each object."""

from __future__ import annotations

import os
import re
from contextlib import suppress
from dataclasses import replace
from typing import Iterable, Sequence

from yolo_data.config.dataset_keys import OUTLINES
from yolo_data.errors import DataError
from yolo_data.imaging.headers import Header
from yolo_data.index.notes import Kind, Note
from yolo_data.reading.discovery.image_lists import images_at
from yolo_data.reading.discovery.manifest import LabelRules, Manifest, manifests_in, stated_classes
from yolo_data.reading.discovery.roots import dataset_root
from yolo_data.reading.discovery.splits import MissingSplitError, images_by_split
from yolo_data.reading.discovery.view import Survey
from yolo_data.reading.formats.base import (
    NUMBER,
    Claim,
    Rank,
    ReadContext,
    ScanInputs,
    Source,
    format_of_most,
    why_unreadable,
)
from yolo_data.reading.formats.file_per_image import FilePerImage
from yolo_data.reading.labels.fields import fields_of, numbered_lines, numbers
from yolo_data.reading.labels.image_labels import Box, ImageLabels, unlabelled
from yolo_data.reading.labels.object_geometry import NO_GEOMETRY, ObjectGeometry
from yolo_data.reading.scan import Listing, LooseImages
from yolo_data.storage.files import Storage
from yolo_data.support import limits
from yolo_data.support.fingerprint import evenly_spaced
from yolo_data.support.wording import listed

Row = Sequence[float]

_LARGEST_FRACTION = 2.0
_PLAIN_FILE = re.compile(r"(?:[0-9]+ [0-9.e-]+ [0-9.e-]+ [0-9.e-]+ [0-9.e-]+(?:\n|\Z))+")
_LONGEST_PLAIN_FILE = 100_000
_FIRST_FIELD = re.compile(r"^[^\S\n]*(\S*)", re.M)
_PROBED_FILES, _PROBED_BYTES = 100, 8192
_KEYPOINT_REACH = 0.6  # Of a box's side, from its centre. A keypoint may lie just outside.
_FITTING_SHARE, _TELLING_SHARE = 0.9, 0.2  # Of the rows. See `_pose_length_of`.


class Yolo(FilePerImage):
    """Its rows hold class ids, so it reads a label file only when it reads the image."""

    name, title = "yolo", "YOLO labels"
    suffixes = (".txt",)
    pattern = rf"\A{NUMBER}(?:[\s,;]+{NUMBER}){{4}}"
    rank = Rank.COMMON_LABELS
    label_folders = ("labels", "Labels")

    def claim(self, context: ReadContext, survey: Survey) -> Claim:
        """Files with their images' names are labels even if they are damaged, and then say so."""
        claim = super().claim(context, survey)
        if claim.files:
            return claim
        for group in survey.groups_with(self.suffixes):
            if group.paired and not format_of_most(context, group.paired):
                return Claim(self, Rank.BLANK_LABELS, group.paired)
        return claim

    def in_folder(self, context: ReadContext, folder: str, split: str) -> Source:
        """Follow a manifest of an unusual name, unless it is stale or one of several."""
        manifests = [each for each in manifests_in(context.view, folder) if each.splits]
        by_split = images_by_split(context.view, folder, split)
        if manifests and not by_split:
            return self.in_manifest(context, manifests[0], split)
        if len(manifests) == 1 and manifests[0].leads_into_its_folder():
            with suppress(MissingSplitError):
                return self.in_manifest(context, manifests[0], split)
        return self._source(context, folder, by_split, split)

    def in_manifest(self, context: ReadContext, manifest: Manifest, split: str) -> Source:
        view, paths, root = context.view, manifest.paths_of(split), manifest.folder
        # A manifest may be kept far from its data, among a project's configs.
        if not all(path.startswith(root + os.sep) for path in paths):
            first = paths[0]
            root = dataset_root(view, first if view.is_folder(first) else os.path.dirname(first))
        rules = manifest.label_rules()
        return Source(self, paths, root, is_whole=False, manifest=manifest.path, facts=rules)

    def scan_inputs(self, context: ReadContext, source: Source) -> ScanInputs:
        view, storage, task, root = context.view, context.storage, context.task, source.root
        images, repeats = images_at(view, source.paths, root)
        pairing = self.label_finder(context, root).pair(images, source.paths)
        image_folders = dict.fromkeys(image.rpartition(os.sep)[0] for image in images)
        stated = stated_classes(view, root, image_folders, pairing.folders, source.manifest)
        notes = [*repeats, *pairing.notes, *stated.notes]
        label_files = list(filter(None, pairing.label_files))

        def listing() -> Listing:
            self._refuse_other_formats(context, label_files)
            rules, guesses = _guess_poses(storage, stated.rules, label_files)

            def labels_of(number: int, header: Header) -> ImageLabels:
                file = pairing.label_files[number]
                if file is None:
                    return unlabelled(images[number])
                text = storage.read_text(file, limits.LABEL_FILE_BYTES)
                return parse_labels(text, file, rules, task)

            def count_used_classes() -> int:
                texts = (storage.read_text(file, limits.LABEL_FILE_BYTES) for file in label_files)
                return count_classes(zip(label_files, texts), rules)

            is_counted = rules.names or rules.stated_class_count
            return Listing(
                LooseImages(storage, images, labels_of, rules.schema),
                label_files,
                pairing.folders,
                stated.files,
                notes + guesses,
                None if is_counted else count_used_classes,
            )

        return ScanInputs(label_files, (stated.rules, notes, "\n".join(images)), listing)

    def _refuse_other_formats(self, context: ReadContext, files: Sequence[str]) -> None:
        found = format_of_most(context, files) or self
        if not found.is_readable:
            raise DataError(why_unreadable(found.title, files))
        if found is not self:
            raise DataError(
                f"{listed(files)}: these are {found.title}, and not YOLO's. Name the dataset's "
                f"folder, and set dataset.format to {found.name}."
            )


def parse_labels(text: str, path: str, rules: LabelRules, task: str = "") -> ImageLabels:
    """Read every row that can be read, and give a note for each of the others."""
    labels = ImageLabels(path)
    if task in ("", OUTLINES) and labels.add_if_clean(_parse_plain_file(text, rules)):
        return labels
    rows = []
    for number, line in numbered_lines(text, path):
        if fields := fields_of(line):
            rows.append((number, line, fields, numbers(fields)))
    longer = [values for _, _, _, values in rows if values and len(values) > 5]
    # Seven values are a triangle, or a box with a confidence and a track id. An id above 1 tells.
    has_tracks = any(len(row) == 7 and row[6] > 1 and row[6].is_integer() for row in longer)
    has_ids_first = bool(longer) and _have_track_ids_first(longer)
    for number, line, fields, values in rows:
        if values is None:
            is_named = len(fields) >= 5 and fields[0][:1].isalpha() and numbers(fields[-4:])
            labels.note(Kind.NAMED_CLASS if is_named else Kind.NOT_NUMBERS, number, line)
            continue
        if has_ids_first and len(values) == 6:
            values.append(values.pop(1))
        is_track = has_tracks and len(values) == 7 and values[6].is_integer()
        _add_row(labels, values, is_track, rules, task, number, line)
    return labels


def count_classes(files: Iterable[tuple[str, str]], rules: LabelRules) -> int:
    """Count the classes that some files use, given the path and the text of each."""
    count, known = 0, {""}
    for file, text in files:
        if known.issuperset(_FIRST_FIELD.findall(text)):  # It has no new class, so skip parsing.
            continue
        largest = max((int(box[0]) for box in parse_labels(text, file, rules).boxes), default=-1)
        known.update(map(str, range(count, largest + 1)))
        count = max(count, largest + 1)
    return count


def _guess_poses(
    storage: Storage, rules: LabelRules, files: Sequence[str]
) -> tuple[LabelRules, list[Note]]:
    """Look at some files where no manifest says whether long rows are poses or polygons.

    Return the rules with what was guessed, and a note if the rows are taken for poses.
    """
    if rules.pose_length or rules.task in ("segment", "obb"):
        return rules, []
    rows: list[Row] = []
    for file in evenly_spaced(files, _PROBED_FILES):
        head = storage.head_of(file, _PROBED_BYTES)
        lines = head.splitlines()
        if len(head) > _PROBED_BYTES - 8:  # The last line may be cut short.
            lines.pop()
        rows += filter(None, (numbers(fields_of(line)) for line in lines))
        if rows and len(rows[0]) == 5:  # The usual case needs one file.
            return rules, []
    length = _pose_length_of(rows)
    if length is None:
        return rules, []
    note = Note(Kind.GUESSED_POSES, os.path.dirname(files[0]), detail=f"{length} values in each")
    return replace(rules, pose_length=length), [note]


def _parse_plain_file(text: str, rules: LabelRules) -> list[Box]:
    """Convert a usual file all at once. Any other gives no rows, and is read line by line."""
    if rules.unnamed or len(text) > _LONGEST_PLAIN_FILE or not _PLAIN_FILE.fullmatch(text):
        return []
    try:
        values = list(map(float, text.split()))
    except ValueError:
        return []
    classes = values[::5]
    if max(classes) >= (len(rules.names) if rules.names else rules.class_count):
        return []
    return list(zip(classes, values[1::5], values[2::5], values[3::5], values[4::5]))


def _have_track_ids_first(rows: Sequence[Row]) -> bool:
    """Tell `class id cx cy w h`. A centre is all but never a whole number, and a track id is."""
    return all(row[1].is_integer() and 0 < row[5] <= 1 for row in rows if len(row) == 6)


def _add_row(
    labels: ImageLabels,
    values: list[float],
    is_track: bool,
    rules: LabelRules,
    task: str,
    number: int,
    line: str,
) -> None:
    """Add a box, a pose or a polygon. Extra values at its end, such as a score, are left out."""
    count, class_id = len(values), values[0]
    is_box = count in (5, 6, rules.pose_length) or is_track
    if is_box:
        has_extra = count not in (5, rules.pose_length)
        coordinates = values[1:5]
    else:
        has_extra = count % 2 == 0
        coordinates = values[1:-1] if has_extra else values[1:]
        if count < 7 or rules.pose_length or (has_extra and _has_visibility_flags(values)):
            advice = "; a pose needs a matching kpt_shape in data.yaml" if count > 6 else ""
            labels.note(Kind.VALUE_COUNT, number, f"{count} values{advice}")
            return
    class_count = len(rules.names) if rules.names else rules.class_count
    if not (class_id.is_integer() and 0 <= class_id < class_count):
        problem = f"{class_id:g} is not a whole number from 0 to {class_count - 1}"
        labels.note(Kind.BAD_CLASS, number, problem, coordinates if is_box else ())
        return
    if max(coordinates) > _LARGEST_FRACTION:
        labels.note(Kind.PIXEL_VALUES, number, line)
        return

    box, outline = (coordinates, []) if is_box else (_enclosing_cxcywh(coordinates), coordinates)
    if not labels.add(abs(class_id), box, number, line, outline):  # A class may be written as -0.
        return
    if outline:
        labels.polygon_count += 1
    if task:
        geometry = ObjectGeometry.of_polygons([outline]) if outline else _parse_pose(values, rules)
        labels.set_last_geometry(geometry, number, line)
    if has_extra:
        labels.note_last(Kind.EXTRA_COLUMNS, number, line)
    if class_id in rules.unnamed:
        labels.note_last(Kind.UNNAMED_CLASS, number, f"class {class_id:g}")


def _parse_pose(row: Row, rules: LabelRules) -> ObjectGeometry:
    if len(row) != rules.pose_length:
        return NO_GEOMETRY
    length = rules.keypoint_length or (3 if _has_visibility_flags(row) else 2)
    columns = [row[5 + offset :: length] for offset in range(length)]
    return NO_GEOMETRY.with_keypoints(list(zip(*columns)))


def _enclosing_cxcywh(points: Row) -> list[float]:
    xs, ys = points[::2], points[1::2]
    left, top, right, bottom = min(xs), min(ys), max(xs), max(ys)
    return [(left + right) / 2, (top + bottom) / 2, right - left, bottom - top]


def _pose_length_of(rows: Sequence[Row]) -> int | None:
    """Return the number of values in a row, if the rows look like poses.

    A pose is a box and then points inside it, and nearly all rows must fit that. This proves
    little, since a small polygon also lies inside the "box" that its first two corners make. But
    in a polygon the second corner lies among the others, while a pose's width and height, taken as
    a point, often lie far away. Some rows must tell a pose in that way, or by visibility flags.
    """
    lengths = set(map(len, rows))
    if len(lengths) != 1:
        return None
    (length,) = lengths
    has_flags = all(map(_has_visibility_flags, rows))
    if length < 8 or (length % 2 == 0 and not has_flags):
        return None
    fitting = [row for row in rows if _box_holds_points(row, 3 if has_flags else 2)]
    telling = [row for row in fitting if has_flags or not _is_in_box(row[3], row[4], row)]
    if len(fitting) < _FITTING_SHARE * len(rows) or len(telling) < _TELLING_SHARE * len(rows):
        return None
    return length


def _has_visibility_flags(row: Row) -> bool:
    return len(row) > 5 and len(row) % 3 == 2 and set(row[7::3]) <= {0, 1, 2}


def _box_holds_points(row: Row, stride: int) -> bool:
    _, cx, cy, w, h = row[:5]
    is_box = min(w, h) > 0 and max(abs(cx - 0.5) + w / 2, abs(cy - 0.5) + h / 2) <= 0.51
    points = zip(row[5::stride], row[6::stride])
    return is_box and all(_is_in_box(x, y, row) for x, y in points if x or y)  # 0, 0 is unlabelled.


def _is_in_box(x: float, y: float, row: Row) -> bool:
    _, cx, cy, w, h = row[:5]
    return abs(x - cx) <= _KEYPOINT_REACH * w and abs(y - cy) <= _KEYPOINT_REACH * h

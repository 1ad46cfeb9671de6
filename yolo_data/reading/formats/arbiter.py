"""Deciding between the formats: which of them reads a folder, or a file that the user has named."""

from __future__ import annotations

from typing import Sequence

from yolo_data.config.keys import AUTO
from yolo_data.errors import DataError
from yolo_data.reading.discovery.image_lists import is_image_list, is_image_set
from yolo_data.reading.discovery.view import memoized
from yolo_data.reading.formats.base import Claim, Format, Layout, Rank, ReadContext, format_of
from yolo_data.reading.formats.table import DEFAULT_FORMAT
from yolo_data.support.log import logger


def format_of_folder(context: ReadContext, folder: str) -> Format:
    """Rank the claims to a folder. A tie is an error, and so is a format that it does not have."""
    claims = claims_to(context, folder)
    winners = _eligible_winners(context, claims)
    if len(winners) > 1:
        names = " or ".join(claim.format.name for claim in winners)
        raise DataError(
            f"{folder} holds {_described(winners)}. Choose with the config key dataset.format "
            f"({names}), or name an annotation file or a data.yaml."
        )
    winner = winners[0].format if winners else _format_without_labels(context, folder, claims)
    for claim in claims:
        if claim.format is not winner:
            reason = claim.reason or f"Precedence goes to {winner.title}."
            logger.debug("%s is not read as %s. %s", folder, claim.format.title, reason)
    return winner


def format_of_containers(context: ReadContext, folder: str) -> Format | None:
    """Return the winner among containers alone, in a folder that has no loose images."""
    if context.survey(folder).image_folders:
        return None
    claims = [c for c in claims_to(context, folder) if c.format.layout is Layout.CONTAINERS]
    winners = _eligible_winners(context, claims)
    if not winners:
        _refuse_unreadable(claims)
    return winners[0].format if len(winners) == 1 else None


def format_of_named_file(context: ReadContext, path: str) -> Format | None:
    """Return the format of a file that is named as the dataset, or None for a list of images."""
    found = None if is_image_set(path) else format_of(context, path)
    is_readable = found is not None and found.is_readable
    if not is_readable:
        for format in context.formats:
            if format.takes_by_name(path):
                return format
    may_be_list = not is_readable or path.lower().endswith(".txt")
    return None if found and may_be_list and is_image_list(context.view, path) else found


def format_of_image_set(context: ReadContext, path: str) -> Format:
    """Return the format for a list of ids that a key names. The default format reads no ids."""
    for format in context.formats:
        is_requested = format.name == context.settings.format and format is not DEFAULT_FORMAT
        if is_requested and format.layout is Layout.FILE_PER_IMAGE:
            return format
    return next(format for format in context.formats if format.takes_by_name(path))


def loose_formats(context: ReadContext, folder: str) -> list[Format]:
    """Return the formats that have label files in a folder, whether or not they can be read."""
    formats = (claim.format for claim in claims_to(context, folder) if claim.files)
    return [format for format in formats if format.layout is not Layout.CONTAINERS]


def indexed_format(context: ReadContext, folder: str) -> Format | None:
    """Return the format whose index a folder holds, if any."""
    formats = (format for format in context.formats if format.has_index(context.view, folder))
    return next(formats, None)


def is_read_by_annotation_files(context: ReadContext, folder: str) -> bool:
    """Tell whether a folder must be read where it is, since its files name images and splits.

    Most such files yield to a common format that has a file for each image.
    """
    formats = [claim.format for claim in _label_claims(claims_to(context, folder))]
    if any(f.layout is Layout.FILE_PER_IMAGE and f.rank is Rank.COMMON_LABELS for f in formats):
        return any(format.prevents_unwrapping for format in formats)
    return any(format.layout is Layout.FILE_PER_SPLIT for format in formats)


@memoized
def claims_to(context: ReadContext, folder: str) -> list[Claim]:
    """Ask the formats about a folder. The unreadable ones matter only where it has no labels."""
    survey = context.survey(folder)
    claims = [format.claim(context, survey) for format in context.formats if format.is_readable]
    if not _label_claims(claims):
        claims += [each.claim(context, survey) for each in context.formats if not each.is_readable]
    return claims


def _label_claims(claims: Sequence[Claim]) -> list[Claim]:
    """Pick the claims to label files that can be read."""
    return [claim for claim in claims if claim.rank >= Rank.BLANK_LABELS]


def _eligible_winners(context: ReadContext, claims: Sequence[Claim]) -> list[Claim]:
    requested = context.settings.format
    if requested != AUTO:
        return [c for c in claims if c.format.name == requested and c.rank >= Rank.ON_REQUEST]
    best_rank = max((claim.rank for claim in claims), default=Rank.ABSENT)
    return [claim for claim in claims if claim.rank == best_rank and claim.rank > Rank.ON_REQUEST]


def _format_without_labels(context: ReadContext, folder: str, claims: Sequence[Claim]) -> Format:
    """Choose for a folder that has only images, or label files deeper than a survey looks."""
    requested = context.settings.format
    format: Format = DEFAULT_FORMAT
    if not format.satisfies(requested):
        format, _, _, reason = {claim.format.name: claim for claim in claims}[requested]
        others = _label_claims(claims)
        if others or format.layout is not Layout.FILE_PER_IMAGE:
            holds = _described(others) or "no such labels"
            raise DataError(
                f"dataset.format is {requested!r}, but {folder} holds {holds}. {reason}"
            )
    if not context.survey(folder).image_folders:  # The images may lie inside unreadable files.
        _refuse_unreadable(claims)
    return format


def _refuse_unreadable(claims: Sequence[Claim]) -> None:
    for claim in claims:
        if claim.rank is Rank.UNREADABLE:
            raise DataError(claim.reason)


def _described(claims: Sequence[Claim]) -> str:
    return " and ".join(f"{claim.format.title} ({claim.files[0]})" for claim in claims)

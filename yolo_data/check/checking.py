"""The command `check` as a function."""

from __future__ import annotations

from typing import Any, Iterable, Mapping

from yolo_data.check.findings import checked_kinds
from yolo_data.check.json_report import as_json
from yolo_data.check.page import as_html
from yolo_data.check.report import DatasetReport, check_dataset, check_indexes
from yolo_data.check.text import as_text, verdict
from yolo_data.config import Config, Settings, loader_settings
from yolo_data.errors import DataError
from yolo_data.index import Index, with_joined_classes
from yolo_data.index.parts import SPLITS
from yolo_data.reading import WHOLE, Data, read_splits
from yolo_data.reading.reader import read_split, with_needed_shapes
from yolo_data.storage.archives import checking_once
from yolo_data.support.log import verbosity
from yolo_data.support.wording import quoted


class Report:
    """What `check` has found. It prints as the command does, and is true if the check passed.

    Attributes:
        ok: Whether there is no error.
        errors: The findings that fail the check, as sentences.
        warnings: The other findings.
        ignored: The findings of the kinds that were to be ignored.
    """

    def __init__(self, report: DatasetReport) -> None:
        self._report = report
        self.ok = not report.errors
        self.errors, self.warnings, self.ignored = report.errors, report.warnings, report.ignored

    def __bool__(self) -> bool:
        return self.ok

    def __str__(self) -> str:
        return as_text(self._report)

    def __repr__(self) -> str:
        return f"<Report: {verdict(self._report)}>"

    def as_json(self) -> dict[str, Any]:
        """Return what `--json` prints."""
        return as_json(self._report)

    def as_html(self) -> str:
        """Return the page that `--html` writes."""
        return as_html(self._report)


@checking_once()
def check(
    splits: Data | Mapping[str, Index],
    cfg: Config | None = None,
    *,
    deep: bool = False,
    strict: bool = False,
    ignore: str | Iterable[str] = (),
    verbose: bool = True,
) -> Report:
    """Examine a dataset as `yolo-data check` does, and return the report. It prints nothing.

    Args:
        splits: Indexes under the names `"train"`, `"val"` and `"test"`, whose classes are joined
            by name. Or one Index, or the path or URL of a dataset.
        cfg: As for Loader. The report says what it would do to the boxes.
        deep: Also decode every image in full.
        strict: Fail on any note.
        ignore: The kinds of finding that may pass, such as `"near_copies"`.
        verbose: Show progress bars.
    """
    ignored_kinds = checked_kinds(ignore)
    settings = loader_settings(cfg).changed({"dataset.train_on_val": True})  # It trains nothing.
    if strict:
        settings = settings.changed({"dataset.strict": True})
    with verbosity(verbose):
        if not isinstance(splits, (Index, Mapping)):
            return Report(check_dataset(splits, settings, deep, ignored_kinds))
        indexes = _as_loaded(splits, settings)
        data = next(iter(indexes.values()))  # Train, if there is one, decides settings for all.
        return Report(check_indexes(indexes, [], data, settings, deep, ignored_kinds))


def _as_loaded(splits: Index | Mapping[str, Index], settings: Settings) -> dict[str, Index]:
    """Apply the config to given indexes, as a Loader does."""
    dataset = settings.dataset
    if isinstance(splits, Index):
        indexes = read_splits(splits, dataset)[0]
    elif splits and all(name in SPLITS and isinstance(splits[name], Index) for name in splits):
        indexes = {
            name: read_split(splits[name], name, dataset) for name in SPLITS if name in splits
        }
    else:
        raise DataError(
            "splits must be a dataset's path, an Index, or a dict of indexes under 'train', 'val' "
            f"and 'test', not {quoted(splits)}."
        )
    shaped = [
        with_needed_shapes(index, dataset, name in ("train", WHOLE))
        for name, index in indexes.items()
    ]
    if len({index.names for index in shaped}) > 1:
        shaped = with_joined_classes(shaped)
    return dict(zip(indexes, shaped))

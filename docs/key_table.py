"""Write `reference/config-keys.md` from the keys' declarations: python docs/key_table.py"""

from itertools import groupby
from operator import attrgetter
from pathlib import Path

from yolo_data.config import KEYS, load_config, settings_of
from yolo_data.config.keys import UNUSED
from yolo_data.reading.formats.table import format_choices

PAGE = Path(__file__).parent / "reference/config-keys.md"
INTRODUCTION = """\
<!-- docs/key_table.py writes this page from yolo_data/config/*_keys.py. Edit those, and run it. -->
# Config keys

[Configs](config.md) explains how to set a key. A key's full name starts with its heading, as in
`dataset.train.mixup`. The column `training-640` gives the key's value in the default recipe, if that
differs from the key's own default.

A [saved state](loader.md#saved-states) records the keys that decide the samples, and is refused if they
have changed. Only `max_bbox_per_scale`, `training.epochs` and `close_mosaic` may change. The column "Saved in a state" says when a key is recorded. "If changed" means that it
is recorded when it does not have its default value.
"""  # noqa: E501
COLUMNS = ("Key", "Default", "`training-640`", "Range", "Saved in a state", "Meaning")


def shown(value):
    if isinstance(value, tuple):
        runs = [(item, len([*equal])) for item, equal in groupby(value)]
        items = (f"{item} ({count} times)" if count > 1 else str(item) for item, count in runs)
        return f"[{', '.join(items)}]"
    if isinstance(value, str):
        return f"`{value}`" if value else "empty"
    return str(value).lower()


def row_of(name, recipe):
    key, value = KEYS[name], attrgetter(name)(recipe)
    allowed = format_choices() if name == "dataset.format" else key.allowed
    return (
        f"`{name.rpartition('.')[2]}`",
        shown(key.default),
        shown(value) if value != key.default else "",
        allowed.wording if allowed else "",
        key.saved.wording if key.saved else "",
        key.meaning,
    )


def table(rows):
    """Leave out the columns that no row fills."""
    columns = [(title, "---", *cells) for title, *cells in zip(COLUMNS, *rows) if any(cells)]
    return "".join(f"| {' | '.join(row)} |\n" for row in zip(*columns))


def page():
    recipe, rows_by_section = settings_of(load_config()), {}
    unused = [name for name, key in KEYS.items() if key.meaning == UNUSED]
    for name in KEYS:
        if name not in unused:
            rows_by_section.setdefault(name.rpartition(".")[0], []).append(row_of(name, recipe))
    tables = [f"## {section}\n\n{table(rows)}" for section, rows in rows_by_section.items()]
    names = ", ".join(f"`{name}`" for name in unused)
    return "\n".join([INTRODUCTION, *tables, f"## Other keys\n\n{UNUSED}\n\n{names}\n"])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")

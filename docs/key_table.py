"""Write `config-keys.md` from the keys' declarations: python docs/key_table.py"""

from itertools import groupby
from operator import attrgetter
from pathlib import Path

from yolo_data.config import KEYS, load_config, settings_of
from yolo_data.config.keys import UNUSED

PAGE = Path(__file__).with_name("config-keys.md")
INTRODUCTION = """\
<!-- docs/key_table.py writes this page from yolo_data/config/*_keys.py. Edit those, and run it. -->
# Config keys

[Config](config.md) explains how to set a key. The column `training-640` gives the value in the recipe that is used when
you name no file, where that differs from the default. A [saved state](loader.md#resuming) resumes only if the keys that
it holds are unchanged, and the column "In a state" says when it holds each one.
"""  # noqa: E501
COLUMNS = ("Key", "Default", "`training-640`", "Range", "In a state", "Meaning")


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
    return (
        f"`{name.rpartition('.')[2]}`",
        shown(key.default),
        shown(value) if value != key.default else "",
        key.allowed.wording if key.allowed else "",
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

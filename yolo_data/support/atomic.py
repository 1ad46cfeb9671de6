"""Writing a file or a folder so that it appears whole or not at all."""

from __future__ import annotations

import os
import secrets
import shutil
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Iterator

PARTIAL_SUFFIX = ".partial"  # Of a draft, which only a killed process leaves behind.
_NAME_LENGTH = 50  # Characters. A draft's name must fit wherever its target's does.


@contextmanager
def written_atomically(target: Path, draft: Path | None = None) -> Iterator[Path]:
    """Give a path at which to make a file or a folder. It is renamed to `target` at the end.

    After an error the draft is removed. A file replaces an earlier one, but a folder that is not
    empty is never replaced: that raises OSError. The draft lies beside `target`, unless the caller
    names another `draft` on the same drive.
    """
    unique_name = f"{target.name[:_NAME_LENGTH]}.{secrets.token_hex(8)}{PARTIAL_SUFFIX}"
    draft = draft or target.with_name(unique_name)
    try:
        yield draft
        os.replace(draft, target)
    except BaseException:
        shutil.rmtree(draft, ignore_errors=True)
        with suppress(OSError):
            draft.unlink()
        raise


def remove_folder_atomically(folder: Path) -> None:
    """Rename a folder before emptying it, so that a kill cannot leave half of it under its name."""
    remains = folder
    if folder.suffix != PARTIAL_SUFFIX:
        remains = folder.with_name(folder.name + PARTIAL_SUFFIX)
        shutil.rmtree(remains, ignore_errors=True)
        folder.rename(remains)
    shutil.rmtree(remains)

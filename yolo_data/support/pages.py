"""Filling the HTML templates in `yolo_data/templates`."""

from __future__ import annotations

import base64
import io
from typing import Any

from PIL import Image

from yolo_data.support.wording import counted, printable


def render_page(template: str, **variables: Any) -> str:
    """Return a page. Every value is escaped, so that no name or path can become markup."""
    import jinja2  # Only a command that writes a page waits for this import.
    from markupsafe import Markup

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("yolo_data"),
        autoescape=True,
        finalize=lambda value: value if isinstance(value, Markup) else printable(str(value)),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["counted"] = counted
    environment.filters["data_url"] = lambda picture: Markup(_data_url(picture))
    return environment.get_template(template).render(variables)


def _data_url(picture: Image.Image) -> str:
    jpeg = io.BytesIO()
    picture.save(jpeg, "JPEG", quality=85, subsampling=0)  # Thin coloured lines need full chroma.
    return f"data:image/jpeg;base64,{base64.b64encode(jpeg.getvalue()).decode()}"

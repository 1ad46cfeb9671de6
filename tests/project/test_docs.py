"""The docs agree with the code."""

import importlib
import re
import runpy

from tests.helpers import ROOT

ARCHITECTURE = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
DESIGN = (ROOT / "docs/design.md").read_text(encoding="utf-8")


def test_the_table_of_keys_matches_their_declarations():
    script = runpy.run_path(str(ROOT / "docs/key_table.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "Run docs/key_table.py."


def test_every_file_that_the_architecture_names_exists():
    paths = re.findall(r"`([\w/*]+(?:\.py|/))`", ARCHITECTURE + DESIGN)
    assert len(paths) > 40
    for path in paths:
        assert any([*top.glob(path.rstrip("/"))] for top in (ROOT, ROOT / "yolo_data")), path


def test_the_layers_in_the_docs_are_those_that_are_enforced():
    table = ARCHITECTURE.split("| Layer | Job |\n|---|---|\n")[1].split("\n\n")[0]
    documented = [re.findall(r"`(\w+)", row.split("|")[1]) for row in table.splitlines()]
    contract = (ROOT / "pyproject.toml").read_text().split('"__main__",')[1].split("]")[0]
    assert documented == [re.findall(r"\w+", row) for row in contract.strip().splitlines()]


def test_the_api_reference_has_every_public_name():
    pages = "".join(page.read_text("utf-8") for page in ROOT.glob("docs/reference/api*.md"))
    shown = re.findall(r"^::: (.*)", pages, re.M)
    for part in ("", ".detect", ".export", ".ipu", ".multimodal", ".service", ".transforms"):
        module = importlib.import_module(f"yolo_data{part}")
        names = {f"{module.__name__}.{name}" for name in module.__all__}
        assert module.__name__ in shown or names <= set(shown), part


def test_the_links_outside_the_site_lead_to_files():
    for page in ("README.md", "CONTRIBUTING.md", "CHANGELOG.md"):
        links = re.findall(r"\]\(([^)#]+)", (ROOT / page).read_text("utf-8"))
        assert links and [link for link in links if not (ROOT / link).exists()] == []

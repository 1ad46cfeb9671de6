"""The docs agree with the code."""

import re
import runpy

from tests.helpers import ROOT

ARCHITECTURE = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")


def test_the_table_of_keys_matches_their_declarations():
    script = runpy.run_path(str(ROOT / "docs/key_table.py"))
    assert script["PAGE"].read_text(encoding="utf-8") == script["page"](), "Run docs/key_table.py."


def test_every_file_that_the_architecture_names_exists():
    paths = re.findall(r"`([\w/*]+(?:\.py|/))`", ARCHITECTURE)
    assert len(paths) > 40
    for path in paths:
        assert any([*top.glob(path.rstrip("/"))] for top in (ROOT, ROOT / "yolo_data")), path


def test_the_layers_in_the_docs_are_those_that_are_enforced():
    table = ARCHITECTURE.split("| Layer | Job |\n|---|---|\n")[1].split("\n\n")[0]
    documented = [re.findall(r"`(\w+)", row.split("|")[1]) for row in table.splitlines()]
    contract = (ROOT / "pyproject.toml").read_text().split('"__main__",')[1].split("]")[0]
    assert documented == [re.findall(r"\w+", row) for row in contract.strip().splitlines()]

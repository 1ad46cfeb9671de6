"""A script that calls the released commands, or reads their JSON, keeps working."""

import json

import pytest

from . import GOLDEN, commands, json_keys
from .datasets import write_untidy_dataset

OPTIONS = json.loads((GOLDEN / "commands.json").read_text())
REPORTS = json.loads((GOLDEN / "reports.json").read_text())


@pytest.mark.parametrize("command", OPTIONS)
def test_a_command_takes_the_released_flags_and_choices(command):
    words = command.split()[1:]
    options = commands.options_of(*words)
    for flag, value in OPTIONS[command].items():
        if flag:
            assert flag in options
            assert bool(options[flag]) == bool(value), f"whether {flag} takes a value"
        for choice in commands.choices_in(value):
            # A wrong choice is refused before `--help` is reached.
            status, _ = commands.run(*words, *filter(None, [flag, choice]), "--help")
            assert status == 0, (flag, choice)


@pytest.mark.parametrize("name", REPORTS)
def test_a_json_report_has_the_released_keys(name, tmp_path):
    report = commands.report(name, write_untidy_dataset(tmp_path / "untidy"))
    assert report["version"] == 1
    assert json_keys.lost(REPORTS[name], report) == {}

"""`trainer_for` in Ultralytics itself. The checks are in trainer_checks.py."""

import socket

import pytest

from tests.helpers import ROOT, finish, python
from tests.training import torchrun

pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("offline_ultralytics")]
CHECKS = ROOT / "tests/integrations/trainer_checks.py"


@pytest.mark.parametrize("check", ["training", "arguments"])
def test_the_trainers(tmp_path, check):
    status, _, errors = finish(python(CHECKS, check, tmp_path))
    assert status == 0, errors


def test_two_processes_share_each_epoch(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", socket.if_indextoname(1))  # The loopback interface.
    status, _, errors = torchrun(CHECKS, "ddp", tmp_path)
    assert status == 0, errors

"""A released client works with today's server.

That client refuses a description or remarks with any other keys, and a stream with any other
schema. So those are compared whole. Only `health` and `statistics` may grow.
"""

import json

import pytest

pyarrow = pytest.importorskip("pyarrow")
flight = pytest.importorskip("pyarrow.flight")

from . import GOLDEN, json_keys, summaries, wire  # noqa: E402
from .cases import MODES  # noqa: E402

RELEASED = json.loads((GOLDEN / "wire.json").read_text())


@pytest.fixture(scope="module")
def client(tmp_path_factory):
    with wire.served(tmp_path_factory.mktemp("wire")) as client:
        yield client


def test_the_released_actions_are_listed(client):
    assert set(RELEASED["actions"]) <= set(client.actions())


@pytest.mark.parametrize("mode", MODES)
def test_the_description_is_the_same_to_the_byte(mode, client):
    # Its digest is in every ticket, and a client compares the servers of a pool by it.
    assert client.act("describe", RELEASED[mode]["order"]) == RELEASED[mode]["description"]


@pytest.mark.parametrize("mode", MODES)
def test_a_released_ticket_gets_the_released_stream(mode, client):
    table, _ = client.get(RELEASED[mode]["ticket"])
    released = pyarrow.ipc.open_stream((GOLDEN / f"wire-{mode}.arrows").read_bytes()).read_all()
    assert table.schema == released.schema
    description = json.loads(RELEASED[mode]["description"])
    summary = summaries.summarise([wire.arrays_in(released, description)])
    summaries.assert_matches([wire.arrays_in(table, description)], summary)


@pytest.mark.parametrize("mode", MODES)
def test_each_batch_begins_with_the_released_remarks(mode, client):
    _, remarks = client.get(RELEASED[mode]["ticket"])
    assert without_wording(remarks) == without_wording(RELEASED[mode]["remarks"])


def without_wording(remarks_by_row):
    """Keep of each failure its index, the end of its path, and the type of its reason."""
    return {
        int(row): {
            **remarks,
            "failures": [
                (index, path.endswith(wire.DAMAGED), type(reason))
                for index, path, reason in remarks["failures"]
            ],
        }
        for row, remarks in remarks_by_row.items()
    }


def test_a_ticket_for_no_batch_is_answered(client):
    # A client sends one to have a server work ahead.
    ticket = wire.encoded(**{**json.loads(RELEASED["train"]["ticket"]), "count": 0})
    table, remarks = client.get(ticket)
    assert (len(table), remarks) == (0, {})


def test_release_frees_a_client(client):
    client.get(RELEASED["train"]["ticket"])
    before = json.loads(client.act("statistics"))["clients"]
    assert client.act("release", RELEASED["release"]["request"]) == RELEASED["release"]["reply"]
    assert json.loads(client.act("statistics"))["clients"] == before - 1


@pytest.mark.parametrize("action", ["health", "statistics"])
def test_a_report_has_the_released_keys(action, client):
    reply = json.loads(client.act(action))
    assert reply["version"] == 1
    assert json_keys.lost(RELEASED[action], reply) == {}


def test_a_refusal_is_a_server_error_with_its_reason(client):
    order = wire.encoded(**{**json.loads(RELEASED["train"]["order"]), "batch_size": 0})
    with pytest.raises(flight.FlightServerError) as refusal:
        client.act("describe", order)
    assert b"batch_size" in refusal.value.extra_info


def test_a_wrong_token_is_unauthenticated(client):
    with pytest.raises(flight.FlightUnauthenticatedError):
        wire.Client(client.connection, "wrong").act("health")

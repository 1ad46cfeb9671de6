"""Real server processes that are killed, stopped and restarted during an epoch."""

import itertools
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest

from tests.helpers import config, finish, python, write_dataset
from tests.service.serving import (
    SEVERAL_BLOCKS,
    ServerProcess,
    ask,
    assert_same_batches,
    connect,
    eventually,
    local_batches,
    ticket,
)
from yolo_data import DataError
from yolo_data.service import RayPool, RemoteLoader
from yolo_data.service.access import Credentials

pytestmark = pytest.mark.slow

flight = pytest.importorskip("pyarrow.flight")
# So small a buffer that most of an epoch is still to be fetched when a server fails.
ARGUMENTS = {"device": "cpu", "batch_size": 16, "buffer_gb": 0.002}
remote = partial(RemoteLoader, **ARGUMENTS)
CFG = config(64)


@pytest.fixture(scope="module", autouse=True)
def environment(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("YOLO_DATA_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("YOLO_DATA_TOKEN", raising=False)
        yield


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return write_dataset(tmp_path_factory.mktemp("data"), SEVERAL_BLOCKS, (20, 33), ".bmp")


@pytest.fixture(scope="module")
def expected(data):
    return local_batches(data, CFG, batch_size=16, rank=0, world_size=1)


@pytest.fixture(scope="module")
def running(data):
    """Return a function that gives live servers. A start takes seconds, so tests share them."""
    servers = []

    def some(count, port=0):
        servers[:] = [server for server in servers if server.process.poll() is None]
        while len(servers) < count:
            servers.append(ServerProcess(data, "model.image_size", 64, port=port))
        return servers[:count]

    yield some
    for server in servers:
        server.kill()


def epoch_with(loader, addresses, mishap):
    """Run an epoch, in which `mishap` strikes once every server has work."""
    batches = iter(loader)
    first = list(itertools.islice(batches, 3))
    for address in addresses:
        eventually(lambda address=address: ask(address, "statistics")["clients"])
    mishap()
    return [*first, *batches]


@pytest.mark.filterwarnings("ignore:.*has sent no batch")
def test_a_server_that_is_stopped_but_not_dead(running, expected):
    stopped, other = running(2)
    addresses = [stopped.address, other.address]
    try:
        with remote(addresses, timeout=9) as loader:
            stop = partial(stopped.process.send_signal, signal.SIGSTOP)
            assert_same_batches(epoch_with(loader, addresses, stop), expected)
        with pytest.raises(DataError, match=r"within 0\.6 s .*did not answer within 0\.2 s"):
            remote(stopped.address, timeout=0.6)
    finally:
        stopped.process.send_signal(signal.SIGCONT)
    with remote(stopped.address) as loader:
        assert_same_batches(loader, expected)


def test_a_client_exits_cleanly_while_its_server_hangs(running):
    (server,) = running(1)
    script = f"""
import os, signal, psutil
from yolo_data.service import RemoteLoader
loader = RemoteLoader({server.address!r}, device="cpu", timeout=600)
batches = iter(loader)
next(batches)
(fetcher,) = loader._lookahead._producers
while len(fetcher._arrivals) < 2:
    os.sched_yield()
os.kill({server.process.pid}, signal.SIGSTOP)
while psutil.Process({server.process.pid}).status() != psutil.STATUS_STOPPED:
    os.sched_yield()
next(batches)
"""
    try:
        status, _, errors = finish(python("-c", script))
    finally:
        server.process.send_signal(signal.SIGCONT)
    assert status == 0 and len(errors.splitlines()) == 1, errors


def test_eight_clients_at_once_get_their_batches_in_flat_memory(running, data):
    (server,) = running(1)
    orders = [{"batch_size": 32, "seed": n, "rank": n, "world_size": 3} for n in range(2)]
    loaders = [remote(server.address, **orders[number % 2]) for number in range(8)]
    references = [local_batches(data, CFG, 3, **order) for order in orders]
    resident, steps = [], len(loaders[0])

    def check(epoch, number):
        assert_same_batches(loaders[number], references[number % 2][epoch * steps :][:steps])

    with ThreadPoolExecutor(8) as threads:
        for epoch in range(3):
            list(threads.map(partial(check, epoch), range(8)))
            resident.append(psutil.Process(server.process.pid).memory_info().rss)
    for loader in loaders:
        loader.close()
    sent_later = 2 * 8 * steps * sum(tensor.numpy().nbytes for tensor in references[0][0])
    assert resident[-1] - resident[0] < sent_later / 3  # Pixels alone are two thirds of it.


def test_sigterm_ends_a_server_whose_client_neither_reads_nor_leaves(running):
    server = running(2)[1]
    with connect(server.address) as client:
        reader = client.do_get(flight.Ticket(ticket(server.address, 64, stop=None, count=1000)))
        reader.read_chunk()
        sent = [-1]  # It stalls once gRPC's buffers are full.
        while sent.count(sent[-1]) < 5:
            time.sleep(0.1)
            sent.append(ask(server.address, "statistics")["batches"])
        server.process.terminate()
        assert finish(server.process)[0] == 0
        reader.cancel()


def test_one_of_two_servers_killed_for_good(running, expected):
    victim, other = running(2)
    addresses = [victim.address, other.address]
    with remote(addresses) as loader:
        assert_same_batches(epoch_with(loader, addresses, victim.kill), expected)
    with remote(addresses) as loader:
        assert_same_batches(loader, expected)


def test_a_server_killed_and_restarted_and_then_terminated(running, expected):
    (server,) = running(1)

    def restart():
        server.kill()
        running(1, port=server.address.rpartition(":")[2])

    with remote(server.address, timeout=180) as loader, ThreadPoolExecutor(1) as thread:
        newcomers = []

        def mishap():
            restart()
            newcomers.append(thread.submit(remote, server.address, timeout=180))

        assert_same_batches(epoch_with(loader, [server.address], mishap), expected)
        with newcomers[0].result() as newcomer:  # It waited for the server to start.
            assert_same_batches(newcomer, expected)

        with remote(server.address, timeout=3) as orphan:
            (server,) = running(1)
            server.process.terminate()  # With a client still attached.
            status, output, errors = finish(server.process)
            assert status == 0 and output.startswith("Serving train and test batches from cpu")
            expected = ("yolo_data: ", "Scanning: ")  # A busy machine shows a progress bar.
            lines = filter(str.strip, errors.splitlines())
            assert all(line.startswith(expected) for line in lines), errors
            with pytest.raises(DataError, match="No server sent step 0 of epoch 0 within 3 s"):
                list(orphan)


def test_giving_up_names_the_address_and_the_time():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"grpc://127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(DataError, match=rf"No server answered within 0\.3 s \({address}: "):
            remote(address, timeout=0.3)


def test_a_ray_actor_is_killed_and_comes_back(ray, data, expected, tmp_path, monkeypatch):
    with pytest.raises(DataError, match=r"ray\.init"):
        RayPool(data, CFG)
    ray.init("local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=10**8)
    assert ray.util.get_node_ip_address() == "127.0.0.1"
    with monkeypatch.context() as patch:  # Its one real node has the address of loopback.
        patch.setattr(ray, "nodes", lambda: [{"Alive": True}] * 2)
        pool = RayPool(data, CFG, servers=1)

    with pool, RayPool(tmp_path / "absent", servers=1) as faulty:
        (address,) = pool.addresses(timeout=180)
        assert address.startswith("grpc+tls://127.0.0.1:")
        _, credentials = pool._locators[0].locate(Credentials(), 180)
        with pytest.raises(DataError, match="needs a token"):
            ask(address, "health", Credentials(tls_roots=credentials.tls_roots))
        with pytest.raises(DataError, match=r"Ray actor 0 cannot serve.*absent"):
            faulty.loader(timeout=180)
        write_dataset(tmp_path / "absent", 3)  # As when a drive is mounted late.
        (local_address,) = faulty.addresses(timeout=180)
        assert ask(local_address, "health")["ok"]  # With the token that it left for its owner.
        owners = {
            each.pid for each in psutil.net_connections() if address.endswith(f":{each.laddr.port}")
        }
        (actor,) = (
            child for child in psutil.Process().children(recursive=True) if child.pid in owners
        )

        def kill():
            actor.kill()
            assert len(pool.addresses(timeout=180)) == 1  # It waits through the restart.

        with pool.loader(timeout=180, **ARGUMENTS) as loader:
            assert_same_batches(epoch_with(loader, [], kill), expected)
    with pytest.raises(DataError, match="closed"):
        pool.loader()

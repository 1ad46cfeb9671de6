"""The CUDA double catches each kind of fault, and passes the same program once it is corrected."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from tests.doubles.cuda_double import CudaDouble, is_supported

if not is_supported():
    pytest.skip("the double needs Triton 3", allow_module_level=True)

import triton
import triton.language as tl

pytestmark = pytest.mark.usefixtures("cuda_double")
MB = 2**20


@triton.jit(do_not_specialize=["offset"])
def copy_words(addresses, out, offset, count, block: tl.constexpr):
    """Copy 32-bit words from `offset` bytes after the first of `addresses`."""
    places = tl.arange(0, block)
    source = (tl.load(addresses) + offset).to(tl.pointer_type(tl.int32))
    tl.store(out + places, tl.load(source + places, places < count), places < count)


def words(device="cuda"):
    """Return four words, a table that holds their address, and room for a copy."""
    source = torch.arange(4, dtype=torch.int32, device=device)
    return source, torch.tensor([source.data_ptr()], device=device), torch.zeros_like(source)


def side_stream():
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    return stream


def read_after_write(is_correct):
    values, stream = torch.ones(4, device="cuda"), torch.cuda.Stream()
    if is_correct:
        stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        values.sum().item()


def write_after_read(is_correct):
    values, stream = torch.ones(4, device="cuda"), side_stream()
    with torch.cuda.stream(stream):
        values.sum()
    if is_correct:
        stream.record_event().wait()
    values += 1
    stream.synchronize()


def event_before_the_write(is_correct):
    values, stream, event = torch.ones(4, device="cuda"), torch.cuda.Stream(), torch.cuda.Event()
    event.record()
    torch.add(values, 1, out=values)
    if is_correct:
        event.record()
    stream.wait_event(event)
    with torch.cuda.stream(stream):
        values.tolist()


def overlapping_views(is_correct):
    buffer, stream = torch.zeros(16, dtype=torch.uint8, device="cuda"), side_stream()
    buffer[:8].view(torch.float32).fill_(1)
    with torch.cuda.stream(stream):
        buffer[8 if is_correct else 7 :] = 1
    stream.synchronize()


def memory_of_an_earlier_tensor(is_correct):
    torch.ones(4, device="cuda")
    values = torch.empty(4, device="cuda")
    with torch.cuda.stream(side_stream() if is_correct else torch.cuda.Stream()):
        values.zero_().tolist()


def kernel_on_another_stream(is_correct):
    source, table, out = words()
    source += 1
    with torch.cuda.stream(side_stream() if is_correct else torch.cuda.Stream()):
        copy_words[(1,)](table, torch.empty_like(out), 0, 4, 4)
    torch.cuda.synchronize()


def free_during_use(is_correct):
    values = torch.ones(4, device="cuda")
    with torch.cuda.stream(side_stream()):
        values.sum()
        if is_correct:
            values[1:].record_stream(torch.cuda.current_stream())
    del values


def kernel_on_another_device(is_correct):
    _source, table, out = words("cuda:1")
    with torch.cuda.device(1 if is_correct else 0):
        copy_words[(1,)](table, out, 0, 4, 4)
        torch.cuda.synchronize()


def download_read_at_once(is_correct):
    on_host = torch.ones(4, device="cuda").to("cpu", non_blocking=True)
    torch.cuda.synchronize(0 if is_correct else 1)
    on_host.numpy()


def staging_buffer_used_again(is_correct):
    staging = torch.empty(4, pin_memory=True)
    array = staging.numpy()
    for value in range(2):
        array[:] = value
        staging.to("cuda", non_blocking=True)
        event = torch.cuda.current_stream().record_event()
        while is_correct and not event.query():
            pass


FAULTY = {
    read_after_write: "Race",
    write_after_read: "Race",
    event_before_the_write: "Race",
    overlapping_views: "Race",
    memory_of_an_earlier_tensor: "Race",
    kernel_on_another_stream: "Race",
    free_during_use: "Early free",
    kernel_on_another_device: "Wrong device",
    download_read_at_once: "No host wait",
    staging_buffer_used_again: "No host wait",
}


@pytest.mark.parametrize("program", FAULTY)
def test_a_fault_is_caught_and_its_correction_passes(cuda_double, program):
    program(is_correct=True)
    cuda_double.finish()
    assert not cuda_double.faults
    program(is_correct=False)
    cuda_double.finish()
    first = cuda_double.take_faults()[0]
    assert first.startswith(FAULTY[program]) and "test_cuda_double.py:" in first


@pytest.mark.parametrize(
    ("offset", "count", "error"), [(4, 4, "illegal"), (-4, 1, "illegal"), (2, 1, "misaligned")]
)
def test_a_kernels_addresses_are_checked(cuda_double, offset, count, error):
    _source, table, out = words()
    copy_words[(1,)](table, out, 4, 3, 4)  # The word past the end is masked.
    assert out.tolist() == [1, 2, 3, 0]
    with pytest.raises(Exception, match=error):
        copy_words[(1,)](table, out, offset, count, 4)
    assert error in cuda_double.take_faults()[0]


def test_a_kernel_reaches_neither_freed_memory_nor_the_hosts(cuda_double):
    source, table, out = words()
    with pytest.raises(RuntimeError, match="cpu tensor"):
        copy_words[(1,)](table.cpu(), out, 0, 4, 4)
    del source
    with pytest.raises(Exception, match="illegal"):
        copy_words[(1,)](table, out, 0, 4, 4)
    assert len(cuda_double.take_faults()) == 2


@pytest.mark.parametrize("other", ["cpu", "cuda:1"])
def test_tensors_of_two_devices_do_not_mix(cuda_double, other):
    ours, theirs = torch.ones(2, device="cuda"), torch.ones(2, device=other)
    assert (ours + theirs.to(ours) + torch.tensor(1))[torch.tensor([0])].tolist() == [3]
    for mix in (torch.add, torch.Tensor.mul_, lambda *both: torch.cat(both)):
        with pytest.raises(RuntimeError, match="same device"):
            mix(ours, theirs)
    assert len(cuda_double.take_faults()) == 3


def test_a_tensor_says_where_it_is():
    array = np.zeros(4, np.float32)
    tensor = torch.as_tensor(array, device="cuda:1").add_(1)
    assert not array.any() and tensor.cpu().is_cpu and tensor.to("cuda:1") is tensor
    derived = [tensor[1:], tensor * 2, tensor.half(), tensor.new_zeros(1), *tensor.sort()]
    assert {(each.device, each.is_cuda) for each in derived} == {(torch.device("cuda:1"), True)}
    with pytest.raises(TypeError, match="cuda:1"):
        tensor.numpy()
    with pytest.raises(RuntimeError, match="invalid device"):
        tensor.cuda(2)


def test_a_model_learns_on_a_device():
    model = torch.nn.Linear(2, 1).cuda()
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.1, momentum=0.1), []
    for _ in range(3):
        loss = model(torch.ones(2, device="cuda")).square().sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    assert losses[-1] < losses[0] and model.weight.grad.is_cuda


def test_one_pinned_buffer_goes_up_without_a_wait(cuda_double):
    staging = torch.zeros(16, dtype=torch.uint8).pin_memory()
    staging.numpy()[8:].view(np.int64)[:] = 7
    assert staging[8:].is_pinned() and not staging.clone().is_pinned() and not staging.is_cuda
    number = staging.to("cuda", non_blocking=True)[8:].view(torch.int64)
    assert [copy.name for copy in cuda_double.copies] == ["upload"] and not cuda_double.syncs
    assert number.is_cuda and number.item() == 7


@pytest.mark.parametrize(
    ("count", "call"),
    [
        (0, lambda x: (x.shape, len(x), x.sum(), x[0], torch.where(x > 0, x, 0))),
        (1, lambda x: bool(x[0])),
        (1, lambda x: x[x > 0]),
        (1, torch.nonzero),
        (1, lambda x: x.new_tensor([1])),
        (2, lambda x: x.cpu().cuda()),
        (1, lambda x: torch.empty(4).copy_(x, non_blocking=True)),
        (0, lambda x: torch.empty(4, pin_memory=True).copy_(x, non_blocking=True)),
    ],
)
def test_host_waits_are_counted(cuda_double, count, call):
    call(torch.ones(4, device="cuda"))
    assert [sync.thread for sync in cuda_double.syncs] == ["MainThread"] * count


def test_a_kernel_is_compiled_for_each_specialisation(cuda_double):
    _source, table, out = words()

    def compiles(*arguments, **options):
        before = len(cuda_double.compilations)
        copy_words[(1,)](table, *arguments, **options)
        return len(cuda_double.compilations) > before

    copy_words.warmup(torch.int64, torch.int32, 0, 2, 4, grid=(1,))
    assert not compiles(out, 0, 2, 4) and not compiles(out, 4, 3, block=4)
    assert compiles(out, 0, 1, 4) and compiles(out, 0, 0, 4)  # 1, and a multiple of 16.
    assert compiles(out[1:], 0, 2, 4) and compiles(out, 0, 2, 8)
    assert compiles(out, 0, 2, 4, num_warps=8)
    assert [launch.name for launch in cuda_double.launches] == ["copy_words"] * 7


@pytest.mark.parametrize(
    ("knob", "error"), [("triton_starts", "C compiler"), ("triton_compiles", "PTXAS")]
)
def test_triton_can_be_made_to_fail(cuda_double, knob, error):
    _source, table, out = words()
    setattr(cuda_double, knob, False)
    with pytest.raises(Exception, match=error):
        copy_words[(1,)](table, out, 0, 4, 4)
    assert not cuda_double.launches and not cuda_double.compilations


def test_each_devices_memory_adds_up(cuda_double):
    def figures(device):
        names = ("memory_allocated", "memory_reserved", "max_memory_allocated")
        free, total = torch.cuda.mem_get_info(device)
        return [
            size / MB for size in (*(getattr(torch.cuda, n)(device) for n in names), free, total)
        ]

    cuda_double.total_memory, cuda_double.capability = 10 * MB, (7, 5)
    kept, dropped = (torch.empty(size * MB, dtype=torch.uint8, device=1) for size in (2, 5))
    for size in (4 * MB, 2**50):
        with pytest.raises(torch.cuda.OutOfMemoryError, match="GPU 1"):
            kept.new_empty(size)
    del dropped
    assert figures(1) == [2, 7, 7, 3, 10] and figures(0) == [0, 0, 0, 10, 10]
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats(1)
    assert figures("cuda:1") == [2, 2, 2, 8, 10]
    properties = torch.cuda.get_device_properties(1)
    assert (properties.major, properties.minor) == torch.cuda.get_device_capability() == (7, 5)
    assert properties.total_memory == 10 * MB and "test double" in torch.cuda.get_device_name()


def test_events_time_only_what_has_ended():
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    start.record()
    torch.ones(4, device="cuda")
    end.record()
    with pytest.raises(RuntimeError, match="completed"):
        start.elapsed_time(end)
    assert [torch.cuda.default_stream().query() for _ in range(2)] == [False, True]
    assert start.elapsed_time(end) > 0


def test_a_new_thread_sees_the_devices_but_inherits_no_choice():
    with torch.cuda.stream(torch.cuda.Stream(1)), ThreadPoolExecutor(1) as pool:
        tensor = pool.submit(torch.ones, 1, device="cuda").result()
        assert pool.submit(torch.cuda.current_stream, 1).result() is torch.cuda.default_stream(1)
        assert (tensor.device.index, torch.cuda.current_device()) == (0, 1)


def test_a_double_inside_another_has_its_own_records(cuda_double):
    with CudaDouble() as inner:
        read_after_write(is_correct=False)
    assert inner.faults and not cuda_double.faults and torch.ones(1, device="cuda").is_cuda


def test_a_torch_data_loader_pins_its_batches():
    loader = torch.utils.data.DataLoader(range(4), batch_size=2, num_workers=1, pin_memory=True)
    assert [batch.is_pinned() for batch in loader] == [True, True]


def test_an_optimiser_steps_on_a_device():
    weights = torch.ones(2, device="cuda:1", requires_grad=True)
    weights.sum().backward()
    torch.optim.Adam([weights], lr=0.5).step()
    assert weights.tolist() == pytest.approx([0.5, 0.5])


@pytest.mark.parametrize("capability, is_native", [((7, 5), False), ((8, 0), True)])
def test_bfloat16_is_native_from_capability_8(cuda_double, capability, is_native):
    cuda_double.capability = capability
    assert torch.cuda.is_bf16_supported()
    assert torch.cuda.is_bf16_supported(including_emulation=False) == is_native

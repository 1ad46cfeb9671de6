"""The Triton kernels compile for real GPUs, with the arguments of the product's own launches.

`.ci/run` also runs this file on the oldest Triton that the package accepts.
"""

import json
from pathlib import Path

import pytest

from tests.helpers import finish, python
from yolo_data.devices.choice import has_triton

pytestmark = pytest.mark.slow

# Triton's own launcher specialises the arguments, so alignment hints are as on a GPU. Only its
# driver is replaced, and the launch stops once the kernel is compiled.
PROGRAM = r"""
import json, re, subprocess, sys, tempfile
from pathlib import Path
from types import SimpleNamespace
sys.path.insert(0, sys.argv[2])
import numpy as np, torch, triton
from triton.backends.compiler import GPUTarget
from tests.helpers import config, recipe_of
from yolo_data.batch.spec import BatchSpec
from yolo_data.layout.letterbox import OutputSize
from yolo_data.config import load_config, loader_settings
from yolo_data.devices.backends import HostBackend
from yolo_data.pixels.gpu_decoder import GpuDecoder
from yolo_data.pixels.gpu_kernel import place_images
from yolo_data.render import TritonRenderer, gpu
from yolo_data.render.scene import blank_scene

capability = int(sys.argv[1])
triton.runtime.driver.set_active(SimpleNamespace(
    get_current_target=lambda: GPUTarget("cuda", capability, 32),
    get_current_device=lambda: 0,
    get_current_stream=lambda device: 0,
))
run = triton.JITFunction.run
cuobjdump = Path(triton.__file__).parent / "backends/nvidia/bin/cuobjdump"

def compile_only(self, *arguments, warmup, **options):
    kernel = run(self, *arguments, warmup=True, **options)
    with tempfile.NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        listing = subprocess.check_output([cuobjdump, "-sass", file.name], text=True)
    names = re.findall(r"/\*[0-9a-f]{4,}\*/\s+(?:@\S+ )?([A-Z]\w+)", listing)
    per_thread = gpu.PIXELS_PER_PROGRAM // (32 * kernel.metadata.num_warps)
    print(json.dumps({
        "name": kernel.name,
        "is_for_target": f".target sm_{capability}" in kernel.asm["ptx"],
        "has_hints": "tt.divisibility = 16" in kernel.asm["ttir"],
        "barriers": names.count("BAR"),
        "instructions": (len(names) - names.count("NOP")) / per_thread,
    }))

def compile_for(spec, recipe):
    renderer = TritonRenderer(spec, HostBackend())
    for form in recipe.variants:
        for render in renderer.render_calls(blank_scene(form), [renderer.new_images()]):
            render()

triton.JITFunction.run = compile_only
for dtype, channels, keys, strengths in [
    (torch.uint8, 3, {}, {}),
    (torch.float16, 3, {"dataset.mosaic": False}, {"mixup": 0.5, "cutout": 0.5}),
    (torch.float32, 1, {}, {"mixup": 0.5, "cutout": 0.5}),
    (torch.uint8, 3, {}, {"copy_paste": 0.5, "cutmix": 0.5, "mixup": 0.5}),
]:
    spec = BatchSpec(1, channels, OutputSize(640, 640), dtype, 1, True)
    compile_for(spec, recipe_of(config(640, keys, **strengths), is_training=True))
floats = {"model.uint_io": False, "dataset.mean": [0.5], "dataset.std": [0.2]}
for cfg in [
    load_config("training-detr"),
    config(640, {**floats, "model.input_channels": 5, "dataset.value_range": [0, 4095]}),
    config(640, gray=0.5, rot90=0.5, zoom_range=[0.1, 2], photometric=0.5),
]:
    compile_for(BatchSpec.from_settings(loader_settings(cfg), True, 1, True), recipe_of(cfg))
for channels in (3, 1):
    host = SimpleNamespace(channels=channels)
    decoder = SimpleNamespace(_kernel=place_images, backend=HostBackend(), host=host)
    GpuDecoder._place(decoder, np.ones((2, 8), np.int64))
"""


@pytest.mark.skipif(not has_triton(), reason="needs Triton 3")
@pytest.mark.parametrize("capability", [75, 80, 90])
def test_the_kernels_compile_with_no_barrier(tmp_path, monkeypatch, capability):
    import triton

    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    folder = Path(triton.__file__).parent.parent  # The child would not inherit PYTHONPATH.
    status, output, errors = finish(python("-c", PROGRAM, capability, folder))
    assert status == 0, errors
    kernels = list(map(json.loads, output.splitlines()))
    assert len(kernels) == 12
    assert all(kernel["is_for_target"] and kernel["has_hints"] for kernel in kernels)
    # That one sums over an image, so its threads have to meet.
    assert {kernel["name"] for kernel in kernels if kernel["barriers"]} == {"measure_pivots"}
    assert 100 < kernels[0]["instructions"] < 230  # For a pixel of the default recipe.

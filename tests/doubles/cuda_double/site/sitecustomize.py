"""Run any program, and the Pythons that it starts, on the CUDA double.

    PYTHONPATH=tests/doubles/cuda_double/site python -m yolo_data bench --device cuda:1

CUDA_DOUBLE may hold knobs, as JSON. At its exit, the first process prints the faults of all of
them, and fails if there are any. They reach it through a file, since a child may be killed, or its
status ignored.
"""

import atexit
import importlib.util
import os
import sys
import tempfile
from pathlib import Path

_PACKAGE = Path(__file__).resolve().parent.parent
_FAULT_FILE = "CUDA_DOUBLE_FAULT_FILE"


class InstallAfterTorch:
    """An import hook, so that a Python that never imports torch does not wait for it."""

    def find_spec(self, name, path=None, target=None):
        if name != "torch" or self not in sys.meta_path:
            return None
        position = sys.meta_path.index(self)
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        sys.meta_path.insert(position, self)  # This may be a search that no import follows.
        if spec:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), _install())
        return spec


def _install():
    package = _imported_package()
    if not package.is_supported():
        sys.exit("The CUDA double needs Python 3.10 and Triton 3.3, or later ones.")
    fault_file = os.environ[_FAULT_FILE]

    class SharingFaults(package.CudaDouble):
        def fault(self, text):
            if text not in self.faults:
                with open(fault_file, "a") as file:
                    print(text, file=file)
            super().fault(text)

    # It is never removed, because daemon threads may use it to the very end.
    atexit.register(SharingFaults.from_environment().__enter__().finish)


def _imported_package():
    """Import it by its path, since the program may have a `tests` of its own, or none."""
    spec = importlib.util.spec_from_file_location("cuda_double", _PACKAGE / "__init__.py")
    package = sys.modules["cuda_double"] = importlib.util.module_from_spec(spec)
    sys.modules["tests.doubles.cuda_double"] = package  # Or pytest would import a second copy.
    spec.loader.exec_module(package)
    return package


def _report(fault_file, process_id):
    if os.getpid() != process_id:  # A fork inherits the handler.
        return
    faults = dict.fromkeys(fault_file.read_text().splitlines())
    fault_file.unlink()
    if faults:
        print("The CUDA double found faults:", *faults, sep="\n  ", file=sys.stderr, flush=True)
        sys.stdout.flush()
        os._exit(1)  # Nothing else changes the status by now. This handler is the last to run.


os.environ["TRITON_INTERPRET"] = "1"
# A model trains on the host here, many times slower if torch's threads spin on busy cores.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
if _FAULT_FILE not in os.environ:
    descriptor, os.environ[_FAULT_FILE] = tempfile.mkstemp(prefix="cuda-double-")
    os.close(descriptor)
    atexit.register(_report, Path(os.environ[_FAULT_FILE]), os.getpid())
sys.meta_path.insert(0, InstallAfterTorch())

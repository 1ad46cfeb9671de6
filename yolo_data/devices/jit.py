"""How the package's inner loops are compiled, and kept on disk.

Two things here rest on private classes of Numba, since no public setting gives them. Helpers are
optimised only within their callers, which halves the time to compile. And a damaged or unwritable
cache costs only that time, where `cache=True` would raise an error or load broken machine code.
"""

from __future__ import annotations

import gc
import inspect
import pickle
import zlib
from contextlib import suppress
from functools import lru_cache, wraps
from pathlib import Path
from typing import Any, Callable, TypeVar, cast

import numba
from numba import types
from numba.core.caching import FunctionCache, NullCache
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Compiler, CompileResult, Flags, compile_internal
from numba.core.registry import cpu_target
from numba.core.runtime import rtsys
from numba.core.serialize import dumps
from numba.extending import lower_builtin, type_callable

from yolo_data.support.log import logger

Function = TypeVar("Function", bound=Callable[..., Any])
_ERROR_MODEL = "numpy"  # Python's model would add a branch to each division, to check for zero.
_PACKAGE = Path(__file__).parent.parent
# Code and constants that are compiled into the functions of other folders: of all, and of one.
_SHARED_SOURCES = ["devices/jit.py", "devices/simd/*.py", "layout/levels.py"]
_SOURCES_BY_FOLDER = {"pixels": ["imaging/jpegs.py"], "plan": ["config/dataset_keys.py"]}
_has_warned = False


def compiled(function: Function) -> Function:
    """Compile to code that runs without the GIL, and keep it on disk for the next run."""
    # Numba's cache watches only the function's file, but goes by its name. So the name takes
    # a checksum of every file that a helper may be inlined from.
    function.__qualname__ += f"_{_checksum(Path(inspect.getfile(function)).parent):08x}"
    dispatcher = numba.njit(
        nogil=True,
        error_model=_ERROR_MODEL,
        no_cfunc_wrapper=True,
        pipeline_class=_CompilerWithoutCollections,
    )(function)
    try:
        dispatcher._cache = _TolerantCache(function)  # Where `cache=True` puts Numba's cache.
    except RuntimeError:  # Numba found no folder to write to, as in a read-only container.
        dispatcher._cache = _MissingCache()
    return cast(Function, dispatcher)


def inlined(function: Function) -> Function:
    """Compile a helper into its callers. It may not allocate, and so counts no references."""
    return _helper(function, is_inlined=True)


def inner_loop(function: Function) -> Function:
    """Compile a helper as a function, with all registers to itself. It may not allocate."""
    return _helper(function, is_inlined=False)


def _helper(function: Function, is_inlined: bool) -> Function:
    """Let compiled code call a function.

    With `numba.njit`, a helper would be optimised and turned into machine code by itself, and then
    again within each of its callers. That would be half of the time that compiling takes.
    """

    @lru_cache(maxsize=None)
    def translated(*argument_types: types.Type) -> CompileResult:
        flags = Flags()
        flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = True
        flags.forceinline, flags.nrt, flags.error_model = is_inlined, False, _ERROR_MODEL
        typing, target = cpu_target.typing_context, cpu_target.target_context
        library = _HelperLibrary(target.codegen(), function.__name__)
        return compile_internal(typing, target, library, function, argument_types, None, flags, {})

    @type_callable(function)
    def _typer(context: Any) -> Callable[..., types.Type]:
        return wraps(function)(lambda *arguments: translated(*arguments).signature.return_type)

    @lower_builtin(function, types.VarArg(types.Any))
    def _call(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        helper = translated(*signature.args)
        context.add_linking_libs([helper.library])
        return context.call_internal(builder, helper.fndesc, helper.signature, arguments)

    return function


class _HelperLibrary(JITCodeLibrary):
    """Holds a helper's LLVM code as it is, until a compiled function links it in."""

    def add_ir_module(self, module: Any) -> None:
        for function in module.functions:
            if not function.is_declaration and "alwaysinline" not in function.attributes:
                function.attributes.add("noinline")
        super().add_ir_module(module)

    def _optimize_functions(self, module: Any) -> None:
        module.data_layout = self._final_module.data_layout

    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


class _CompilerWithoutCollections(Compiler):
    """Pauses the garbage collector, which would go through all of torch's objects many times."""

    def compile_extra(self, function: Callable[..., Any]) -> CompileResult:
        was_enabled = gc.isenabled()
        gc.disable()
        try:
            return super().compile_extra(function)
        finally:
            if was_enabled:
                gc.enable()


def source_files(folder: Path) -> list[Path]:
    """Return the files from which the compiled functions of a folder may take code or constants."""
    patterns = _SHARED_SOURCES + _SOURCES_BY_FOLDER.get(folder.name, [])
    shared = [file for pattern in patterns for file in sorted(_PACKAGE.glob(pattern))]
    return [*shared, *sorted(folder.glob("*.py"))]


@lru_cache(maxsize=None)
def _checksum(folder: Path) -> int:
    return zlib.crc32(b"".join(map(Path.read_bytes, source_files(folder))))


def _warn_once(cause: str) -> None:
    global _has_warned
    if not _has_warned:
        _has_warned = True
        logger.warning(
            "%s",
            f"The compiled loops cannot be kept, since {cause}. So every start compiles them "
            "again, which takes some seconds. Set NUMBA_CACHE_DIR to a folder that can be "
            "written and that outlasts the run, such as a mounted volume.",
        )


class _MissingCache(NullCache):
    """Warns just before compiling, so a command that compiles nothing says nothing."""

    def load_overload(self, signature: Any, context: Any) -> None:
        _warn_once("neither the package's folder nor your cache folder can be written")


class _TolerantCache(FunctionCache):
    """Treats an entry that cannot be read or written as a miss."""

    def __init__(self, function: Callable[..., Any]) -> None:
        """Raises RuntimeError if there is no folder to write to."""
        super().__init__(function)
        self._cache_file: Any = _CheckedFiles(self._cache_file)

    def load_overload(self, signature: Any, context: Any) -> Any:
        try:
            # Numba would first import all that it can compile, and SciPy. That takes a third of
            # a second, and finished code needs only the functions that manage its memory.
            rtsys.initialize(context)
            return self._load_overload(signature, context)
        except Exception:  # A damaged pickle can raise anything.
            with suppress(OSError):
                self.flush()  # Numba cannot save to a damaged index, so write an empty one.
            return None

    def save_overload(self, signature: Any, result: Any) -> None:
        try:
            super().save_overload(signature, result)
        except OSError as error:
            _warn_once(f"{self.cache_path} cannot be written ({error.strerror})")
        except Exception:  # The index is damaged beyond our reach.
            pass


class _CheckedFiles:
    """Stores each entry with its key and a checksum, since wrong machine code kills the process."""

    def __init__(self, files: Any) -> None:
        self._files, self.flush = files, files.flush

    def save(self, key: Any, entry: Any) -> None:
        content = dumps((key, entry))
        self._files.save(key, (zlib.crc32(content), content))

    def load(self, key: Any) -> Any:
        checksum, content = self._files.load(key) or (None, b"")
        if checksum != zlib.crc32(content):
            return None
        # Numba writes the index first. If the disk then fills, it may lead to another key's file.
        saved_key, entry = pickle.loads(content)
        return entry if saved_key == key else None

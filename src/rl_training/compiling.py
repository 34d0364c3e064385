"""How kernels are compiled and cached."""

import functools
import hashlib
import logging
import os
import tempfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.extending import intrinsic as numba_intrinsic

Function = TypeVar("Function", bound=Callable[..., Any])

# Without Numba's runtime (`_nrt`) a kernel cannot allocate, and counts no references.
_OPTIONS = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}

_log = logging.getLogger(__name__)


def kernel(function: Function) -> Function:
    """Compile `function` for use by other kernels."""
    dispatcher = numba.njit(function, no_cpython_wrapper=True, **_OPTIONS)
    template_for = dispatcher.get_call_template

    def template_for_any_value(arguments: Any, keywords: Any) -> Any:
        # Numba would compile the function again for each constant that it is called with.
        return template_for(tuple(map(numba.types.unliteral, arguments)), keywords)

    dispatcher.get_call_template = template_for_any_value
    return cast(Function, dispatcher)


def intrinsic(function: Callable[..., Any]) -> Any:
    """Declare an operation that `function` writes directly in LLVM's language."""
    return numba_intrinsic(function)


@functools.cache
def _cache_folder() -> str | None:
    """A writable folder that belongs to this exact source code, if there can be one.

    Numba checks only the file that defines a function, and would keep using a kernel after a
    function that it calls has changed.
    """
    digest = hashlib.sha256()
    package = Path(__file__).parent
    for source in [
        Path(__file__),
        package / "config/continuous.py",
        *sorted([*package.glob("fused/*.py"), *package.glob("data/*.py")]),
    ]:
        digest.update(source.read_bytes())
    user_cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = os.environ.get("NUMBA_CACHE_DIR") or user_cache
    folder = Path(root, "rl-training", digest.hexdigest()[:16])
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return None
    return str(folder)


def _skip_warm_up_when_cached(dispatcher: Any) -> None:
    """Before it reads its cache, Numba imports its whole library and builds its runtime, which
    takes half a second and 50 MB. Cached kernels use neither, and compiling still does both.
    """
    cache = getattr(dispatcher, "_cache", None)
    if load := getattr(cache, "_load_overload", None):
        cache.load_overload = load  # type: ignore[union-attr]


class Entry:
    """A kernel that Python calls. It is cached on disk, and runs without the interpreter lock."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self._function = function
        self._compiled: dict[tuple[Any, ...], Callable[..., Any]] = {}

    def compile_for(self, *arguments: Any) -> Callable[..., Any]:
        """The machine code itself, which skips Numba's type dispatch on every call.

        It must be given arguments of these same types, as nothing checks them again.
        """
        signature = tuple(numba.typeof(value) for value in arguments)
        if signature not in self._compiled:
            self._compiled[signature] = self._compile(signature)
        return self._compiled[signature]

    def _compile(self, signature: tuple[Any, ...]) -> Callable[..., Any]:
        folder = _cache_folder()
        if folder is not None:
            name = f"{self._function.__module__}.{self._function.__name__}"
            # Processes that add different signatures to one folder at once can mix up its index.
            own_folder = Path(folder, f"{name}-{zlib.crc32(str(signature).encode()):08x}")
            if not any(own_folder.glob("*/*.nbc")):
                _log.info("Compiling %s, once for this installation.", name.partition(".")[2])
            found, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(own_folder)
            try:
                dispatcher = self._dispatcher(cache=True)
                _skip_warm_up_when_cached(dispatcher)
                return dispatcher.compile(signature)
            except numba.core.errors.NumbaError:
                raise
            except Exception as error:  # a damaged cache file or a full disk
                _log.info("The kernel cache in %s cannot be used: %s", own_folder, error)
            finally:
                numba.config.CACHE_DIR = found
        return self._dispatcher(cache=False).compile(signature)

    def _dispatcher(self, cache: bool) -> Any:
        return numba.njit(self._function, cache=cache, nogil=True, **_OPTIONS)

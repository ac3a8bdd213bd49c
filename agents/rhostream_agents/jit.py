"""Just-in-time compilation of sequential loops with numba, with a cache on disk."""

import os
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, cast

import numba
import platformdirs
from numba.extending import register_jitable

_PACKAGE_DIRECTORY = Path(__file__).parent


def _iterate_cache_roots() -> Iterator[Path]:
    """Yield the candidate parents of the cache directory, in order of preference."""
    if configured_directory := os.environ.get("NUMBA_CACHE_DIR"):
        yield Path(configured_directory)
    yield _PACKAGE_DIRECTORY / "__pycache__"
    yield platformdirs.user_cache_path("rhostream", appauthor=False)
    if sys.platform != "win32":
        directory = Path(tempfile.gettempdir(), f"rhostream-compiled-{os.getuid()}")
        with suppress(OSError):
            directory.mkdir(mode=0o700, exist_ok=True)
            # Cached code is executed, so no other user may have write access.
            status = directory.lstat()
            if status.st_uid == os.getuid() and not status.st_mode & 0o077:
                yield directory


def _create_cache_directory() -> Path | None:
    """Return a writable cache directory for this version of the source, or None."""
    # numba detects changes only in a kernel's own file, so the key covers the whole package.
    source = b"".join(path.read_bytes() for path in sorted(_PACKAGE_DIRECTORY.rglob("*.py")))
    for root in _iterate_cache_roots():
        directory = root / f"kernels-{zlib.crc32(source):08x}"
        with suppress(OSError):
            directory.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=directory).close()
            return directory
    return None


CACHE_DIRECTORY = _create_cache_directory()


def jit[F: Callable[..., Any]](function: F, releases_gil: bool = False) -> F:
    """Compile `function` on its first call. It cannot allocate, so it must work in place."""
    config: Any = numba.config
    previous_directory, config.CACHE_DIR = config.CACHE_DIR, str(CACHE_DIRECTORY)
    try:
        # Without numba's runtime there is no reference counting, so inlined calls cost nothing.
        options: dict[str, Any] = {"error_model": "numpy", "_nrt": False, "nogil": releases_gil}
        return cast(F, numba.njit(cache=CACHE_DIRECTORY is not None, **options)(function))
    finally:
        config.CACHE_DIR = previous_directory


def jit_nogil[F: Callable[..., Any]](function: F) -> F:
    """Compile a long-running `function` to release the GIL, for use in a planning thread."""
    return jit(function, releases_gil=True)


def jit_inline[F: Callable[..., Any]](function: F) -> F:
    """Let kernels inline `function`, which remains an ordinary Python function."""
    register: Any = register_jitable
    return cast(F, register(error_model="numpy", forceinline=True, _nrt=False)(function))


class EntryPointCache:
    """Kernel entry points that bypass numba's dispatch, which costs ten times a short kernel.

    Argument types are resolved once and never checked again. They must stay identical, including
    the arrays' memory layouts.
    """

    def __init__(self) -> None:
        self._entry_points: dict[Any, Any] = {}

    def bind_kernel(
        self, function: Any, args: tuple[Any, ...], example_args: tuple[Any, ...]
    ) -> Any:
        """Return the kernel `function` with `args` bound. The rest must match `example_args`."""
        if numba.config.DISABLE_JIT:  # type: ignore[attr-defined]
            return partial(function, *args)
        if function not in self._entry_points:
            signature = tuple(map(numba.typeof, (*args, *example_args)))
            self._entry_points[function] = function.compile(signature)
        return partial(self._entry_points[function], *args)

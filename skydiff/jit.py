"""How inner loops are compiled, and where the machine code is kept."""

import fcntl
import hashlib
import os
import pickle
import stat
import sys
import tempfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from enum import EnumType
from functools import cache
from pathlib import Path
from typing import Any, cast

import numba
import numpy as np
from numba.core import caching
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import CPUDispatcher
from numba.core.runtime import rtsys

# Everything that lets loops vectorise, but not the assumption that no value is NaN or infinite.
_FAST_MATH = {"reassoc", "contract", "arcp", "nsz", "afn"}


def jit[F: Callable[..., Any]](function: F) -> F:
    """Compile a pixel loop: cached on disk, free of the interpreter's lock, free to reorder sums."""
    return _compile(function, fastmath=_FAST_MATH)


def jit_exact[F: Callable[..., Any]](function: F) -> F:
    """Compile a loop whose arithmetic must run as written."""
    return _compile(function)


def _compile[F: Callable[..., Any]](function: F, **options: Any) -> F:
    if vars(numba.config)["DISABLE_JIT"]:
        return function
    options |= {"nopython": True, "nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
    return cast(F, _Kernel(function, targetoptions=options))


@cache
def _cache_folder() -> Path | None:
    """The first place that can be written."""
    user_cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))  # noqa: PTH111 (never raises)
    chosen = [Path(name)] if (name := os.environ.get("NUMBA_CACHE_DIR")) else []
    for place in [
        *chosen,
        Path(__file__).with_name("__pycache__"),
        *[user_cache / "skydiff"] * user_cache.is_absolute(),
    ]:
        with suppress(OSError):
            (place / "kernels").mkdir(parents=True, exist_ok=True)
            if os.access(place / "kernels", os.W_OK):
                return place.absolute() / "kernels"
    with suppress(OSError):
        place = Path(tempfile.gettempdir(), f"skydiff-{os.geteuid()}")
        place.mkdir(mode=0o700, exist_ok=True)
        # Loading a cache runs its code, so nobody else may have made the folder, or be able to write in it.
        if (found := place.lstat()).st_uid == os.geteuid() and found.st_mode & ~stat.S_ISGID == stat.S_IFDIR | 0o700:
            return place / "kernels"
    return None


@cache
def _file_digest(path: str) -> bytes:
    return hashlib.sha256(Path(path).read_bytes()).digest()


def _ingredients(function: Callable[..., Any]) -> Iterator[bytes]:
    """The constants and loops that are compiled into a loop. numba itself notices only changes to the loop's file."""
    yield _file_digest(function.__code__.co_filename)
    for value in map(function.__globals__.get, function.__code__.co_names):
        if isinstance(value, _Kernel) and value.py_func is not function:
            yield from _ingredients(value.py_func)
        elif isinstance(value, np.ndarray | np.generic):
            yield value.tobytes()
        elif isinstance(value, int | float | tuple | EnumType):
            yield repr(list(value) if isinstance(value, EnumType) else value).encode()


class _Locator(caching.UserProvidedCacheLocator):
    @classmethod
    def from_function(cls, function: Callable[..., Any], path: str) -> _Locator:
        return cls(function, path)

    def get_cache_path(self) -> str:
        return f"{_cache_folder()}/{self.get_suitable_cache_subpath(self._py_file)}"


class _Format(caching.CompileResultCacheImpl):
    _locator_classes = [_Locator]  # noqa: RUF012

    def reduce(self, compiled: Any) -> Any:
        # Loading an environment imports its module, which for numba's own means scipy. Only its constants are needed.
        *rest, environments = super().reduce(compiled)
        return *rest, [environment for environment in environments if environment.consts]


class _Files(caching.IndexDataCacheFile):
    """Files that are damaged, unreadable or left from former code count as absent, and are replaced.

    numba updates the index before the file of code, whose name it uses again, so that file must say what it holds.
    """

    def _load_index(self) -> Any:
        with suppress(Exception):  # a damaged pickle can raise anything
            return super()._load_index()
        return {}

    def save(self, key: Any, data: Any) -> None:
        code = self._dump(data)
        super().save(key, (code, self._source_stamp, key, zlib.crc32(code)))

    def checked(self, key: Any) -> bytes | None:
        with suppress(Exception):
            code, *label = super().load(key)
            if label == [self._source_stamp, key, zlib.crc32(code)]:
                return code
        return None

    def load(self, key: Any) -> Any:
        return pickle.loads(code) if (code := self.checked(key)) else None


class _Cache(caching.FunctionCache):
    _impl_class = _Format

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _Files(self.cache_path, self._impl.filename_base, self._impl.locator.get_source_stamp())
        for path in __file__, function.__code__.co_filename:
            _file_digest(path)  # now, since an upgrade may replace the file before the first call

    def _index_key(self, signature: Any, codegen: Any) -> Any:
        digest = hashlib.sha256(b"".join([_file_digest(__file__), *_ingredients(self._py_func)])).digest()
        return super()._index_key(signature, codegen), digest

    def load_overload(self, signature: Any, context: Any) -> Any:
        # Machine code needs only numba's runtime. The base class imports the whole compiler, for a fifth of a second.
        rtsys.initialize(context)
        return self._load_overload(signature, context)

    def save_overload(self, signature: Any, compiled: Any) -> None:
        with suppress(OSError):  # a full disk costs the next process a compilation, and this one nothing
            super().save_overload(signature, compiled)

    @contextmanager
    def turn(self, signature: Any, context: Any) -> Iterator[None]:
        """Hold the lock of a loop that is not cached: of processes that start together, one compiles it."""
        with ExitStack() as held:
            if not self._cache_file.checked(self._index_key(signature, context.codegen())):
                _announce()
                with suppress(OSError):  # some parallel file systems have no locks
                    self._impl.locator.ensure_cache_path()
                    lock = held.enter_context(Path(self.cache_path, f"{self._impl.filename_base}.lock").open("a"))
                    fcntl.flock(lock, fcntl.LOCK_EX)
            yield


@cache
def _announce() -> None:
    if sys.stderr and sys.stderr.isatty():
        print("skydiff: compiling for this processor; later runs start at once", file=sys.stderr)


class _Kernel(CPUDispatcher):
    def __init__(self, function: Callable[..., Any], *args: Any, **options: Any) -> None:
        super().__init__(function, *args, **options)
        if _cache_folder() and Path(function.__code__.co_filename).is_file():
            self._cache = _Cache(function)

    def _compilation_chain_init_hook(self) -> None:
        """Leave the search for numba's extensions to the compiler, which makes it too."""

    def get_call_template(self, args: Any, options: Any) -> Any:
        """Compile a loop once for all whole numbers, not once for each that another loop passes to it."""
        return super().get_call_template(tuple(map(numba.types.unliteral, args)), options)

    def compile(self, signature: Any) -> Any:
        with global_compiler_lock, ExitStack() as held:
            if isinstance(self._cache, _Cache) and not self.is_compiling:
                held.enter_context(self._cache.turn(signature, self.targetctx))
            return super().compile(signature)

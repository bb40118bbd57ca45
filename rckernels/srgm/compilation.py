"""Numba decorators for this package's kernels."""

import hashlib
from pathlib import Path
from typing import Any

from numba import njit

_SOURCES = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
SOURCE_DIGEST = hashlib.sha256(_SOURCES).hexdigest()[:12]

# For functions that only kernels call. Wrappers for calls from Python would be most of the compile time.
_NO_WRAPPERS: dict[str, Any] = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
compile_internal = njit(error_model="numpy", **_NO_WRAPPERS)


def compile_entry_point(function: Any) -> Any:
    """Compile a function that Python calls, and cache it on disk if Numba finds a writable directory."""
    # Numba invalidates a cached function only when its own file changes, although it includes callees from other
    # files. The cache file is named after `__qualname__`, so the digest makes it depend on the whole package.
    function.__qualname__ += f"_{SOURCE_DIGEST}"
    try:
        return njit(function, error_model="numpy", nogil=True, cache=True)
    except RuntimeError:  # "no locator available": the installation and the home directory are both read-only
        return njit(function, error_model="numpy", nogil=True)

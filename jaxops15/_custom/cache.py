"""Compiled code on disk.

An entry appears by one rename and starts with its own checksum. So processes need no lock: at
worst two compile the same thing, and a damaged entry is a missing one.
"""

import contextlib
import hashlib
import json
import os
import pathlib
import stat
import tempfile
import warnings
from collections.abc import Callable
from typing import Any

import platformdirs

_CHECKSUM_BYTES = hashlib.sha256().digest_size


def folder() -> pathlib.Path | None:
    """Where entries go, or None after a warning if there is no safe place."""
    path = pathlib.Path(
        os.environ.get("JAXOPS15_CACHE_DIR") or platformdirs.user_cache_dir("jaxops15")
    )
    try:
        path.mkdir(mode=0o700, parents=True, exist_ok=True)
        status = path.stat()
    except OSError as error:
        _warn(path, error.strerror)
        return None
    if status.st_uid != os.getuid() or status.st_mode & stat.S_IWOTH:
        _warn(path, "other users could put code there")
        return None
    return path


def cached(key: Any, make: Callable[[], bytes]) -> bytes:
    """What `make` returns, now or in an earlier process that had the same JSON `key`."""
    if (place := folder()) is None:
        return make()
    path = place / f"{hashlib.sha256(json.dumps(key).encode()).hexdigest()}.kernel"
    with contextlib.suppress(OSError):
        entry = path.read_bytes()
        if entry[:_CHECKSUM_BYTES] == _checksum(path, code := entry[_CHECKSUM_BYTES:]):
            return code

    code = make()
    try:
        with tempfile.TemporaryDirectory(dir=place) as private:
            draft = pathlib.Path(private, path.name)
            draft.write_bytes(_checksum(path, code) + code)
            draft.replace(path)
    except OSError as error:
        _warn(place, error.strerror)
    return code


def _checksum(path: pathlib.Path, code: bytes) -> bytes:
    return hashlib.sha256(path.name.encode() + code).digest()


def _warn(path: pathlib.Path, reason: str | None) -> None:
    warnings.warn(
        f"jaxops15 cannot cache kernels in {path} ({reason}), so every process compiles them. "
        "Set JAXOPS15_CACHE_DIR to a folder of your own.",
        RuntimeWarning,
        stacklevel=1,
    )

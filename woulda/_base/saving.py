"""Writing a file so that a reader, or a crash, meets either its old content or all of the new."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from woulda.errors import WouldaError

_RUST_OS_ERROR = re.compile(r"\(os error (\d+)\)")  # polars passes the system's error on as text, in one of its own


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole. A link is followed, and permissions are kept."""
    try:
        is_stream = path.exists() and not (path.is_file() or path.is_dir())  # a pipe or a device must stay what it is
        with path.open("wb") if is_stream else _draft_of(path.resolve()) as file:
            yield file
    except Exception as error:
        cause = _system_error(error)
        if cause is None:
            raise
        raise WouldaError(f"Cannot write {path}: {cause}. Finished work is safe: mend that, and try again.") from error


def write_whole(path: Path, content: bytes) -> None:
    """Write a file all at once, or not at all."""
    with replacing(path) as file:
        file.write(content)


@contextmanager
def _draft_of(target: Path) -> Iterator[BinaryIO]:
    draft = target.parent / f".{target.name}.draft"
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        if target.is_file():
            shutil.copymode(target, draft)
        draft.replace(target)
    finally:
        with suppress(OSError):
            draft.unlink()


def _system_error(error: Exception) -> str | None:
    """What the operating system refused, or None if the error is of another kind."""
    if number := _RUST_OS_ERROR.search(str(error)):
        return os.strerror(int(number[1]))
    if isinstance(error, OSError):
        return error.strerror or str(error)
    return None

"""Writing a file so that a reader, or a crash, meets either its old content or all of the new."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from woulda.errors import WouldaError


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is whole. A link is followed, and permissions are kept."""
    if path.exists() and not (path.is_file() or path.is_dir()):  # a pipe or a device, which must stay what it is
        with path.open("wb") as file:
            yield file
        return
    target = path.resolve()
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
    except OSError as error:
        raise WouldaError(
            f"Cannot write {path}: {error.strerror or error}. Finished work is safe: mend that, and try again."
        ) from error
    finally:
        with suppress(OSError):
            draft.unlink()


def write_whole(path: Path, content: bytes) -> None:
    """Write a file all at once, or not at all."""
    with replacing(path) as file:
        file.write(content)

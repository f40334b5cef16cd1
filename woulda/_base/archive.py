"""Files of plain data, from which reading can run no code: a zip of some JSON, and of the bytes of its arrays."""

import json
import math
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from woulda._base.arrays import Array
from woulda._base.limits import MAX_STORED_NUMBERS
from woulda._base.saving import replacing
from woulda.errors import WouldaError

_TEXT, _ARRAYS = "woulda.json", "arrays.bin"
_ARRAY = "@array"
PLAIN_DTYPES = "biufcUS"  # as `dtype.kind`
_CHUNK = 2**24  # bytes
_ZIP_FAULTS = (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError)  # The last is for a method or a password.


def write_archive(path: Path, data: object) -> None:
    """Write what JSON can hold, and arrays of numbers or text, all at once or not at all."""
    arrays: list[Array] = []
    places: dict[int, int] = {}
    size = 0

    def described(array: Array) -> object:
        nonlocal size
        if id(array) not in places:
            places[id(array)] = size
            arrays.append(array)
            size += array.nbytes
        return {_ARRAY: [array.dtype.str, array.shape, "F" if np.isfortran(array) else "C", places[id(array)]]}

    text = json.dumps(data, default=described, separators=(",", ":"))
    with replacing(path) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr(_TEXT, text)
        with archive.open(_ARRAYS, "w", force_zip64=True) as member:
            for array in arrays:
                raw = array.ravel("F" if np.isfortran(array) else "C").view(np.uint8)
                for first in range(0, len(raw), _CHUNK):
                    member.write(raw[first : first + _CHUNK].data)


def read_archive(path: Path) -> Any:
    """The data of such a file, with read-only arrays. The zip's checksums tell whether it is damaged."""
    try:
        with zipfile.ZipFile(path) as archive:
            if sorted(archive.namelist()) != [_ARRAYS, _TEXT]:
                raise WouldaError(f"{path} is a zip of another kind, such as Stable-Baselines3's.")
            if sum(each.file_size for each in archive.infolist()) > 8 * MAX_STORED_NUMBERS:
                raise WouldaError(f"{path} unpacks to more than the limit of {MAX_STORED_NUMBERS:,} numbers.")
            text, content = archive.read(_TEXT), archive.read(_ARRAYS)
        return json.loads(text, object_hook=lambda table: _array(content, *table[_ARRAY]) if _ARRAY in table else table)
    except OSError as error:
        raise WouldaError(f"Cannot read {path}: {error.strerror or error}.") from error
    except (*_ZIP_FAULTS, ValueError, TypeError, OverflowError, MemoryError) as error:
        raise WouldaError(f"{path} is damaged, or woulda did not write it ({error!s:.100}).") from error


def _array(content: bytes, dtype: str, shape: list[int], order: Any, first: int) -> Array:
    if np.dtype(dtype).kind not in PLAIN_DTYPES or min(shape, default=0) < 0:
        raise ValueError(f"an array of {dtype} with the shape {shape}")
    return np.frombuffer(content, dtype, math.prod(shape), first).reshape(shape, order=order)

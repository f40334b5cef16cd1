"""Reading users' text and TOML files, with every failure turned into a `WouldaError`."""

import gzip
import io
import tomllib
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

from pydantic import BaseModel, ConfigDict, ValidationError

from woulda._base.limits import MAX_TEXT_BYTES
from woulda._base.quoting import brief
from woulda.errors import WouldaError, suggest


class Schema(BaseModel):
    """The keys of one table in a file. Unknown keys are refused."""

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True, allow_inf_nan=False)


SchemaT = TypeVar("SchemaT", bound=Schema)


def read_bytes(path: Path) -> bytes:
    """The content of a file."""
    try:
        if path.stat().st_size > MAX_TEXT_BYTES:
            raise WouldaError(f"{path} is larger than the limit of {MAX_TEXT_BYTES // 10**6} MB. Check the path.")
        return path.read_bytes()
    except OSError as error:
        raise WouldaError(f"Cannot read {path}: {error.strerror}. Check the path.") from error


def read_text(path: Path) -> str:
    """The text of a UTF-8 file, with or without a byte-order mark."""
    return _decoded(read_bytes(path), path)


def read_gzipped_text(path: Path) -> str:
    """The text of a gzipped UTF-8 file."""
    try:
        with gzip.open(io.BytesIO(read_bytes(path))) as file:
            content = file.read(MAX_TEXT_BYTES + 1)
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise WouldaError(
            f"{path} is not a whole gzip file ({error}). Fetch it again or, if it is unpacked, take .gz off its name."
        ) from error
    if len(content) > MAX_TEXT_BYTES:
        raise WouldaError(f"{path} unpacks to more than the limit of {MAX_TEXT_BYTES:,} bytes. Check the path.")
    return _decoded(content, path)


def _decoded(content: bytes, path: Path) -> str:
    try:
        return io.TextIOWrapper(io.BytesIO(content), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        raise WouldaError(f"{path} is not UTF-8 text (byte {error.start}). Save it again as UTF-8.") from error


def read_toml(path: Path) -> dict[str, Any]:
    """The contents of a TOML file."""
    try:
        return tomllib.loads(read_text(path))
    except ValueError as error:
        raise WouldaError(f"{path} is not valid TOML: {error}. Put text and expressions in double quotes.") from error
    except RecursionError as error:
        raise WouldaError(f"{path} nests lists or tables too deeply. Flatten them.") from error


def validate(schema: type[SchemaT], data: Mapping[str, Any], place: str) -> SchemaT:
    """Check one table against its schema, reporting every wrong key. `place` names the table for the user."""
    try:
        return schema.model_validate(data)
    except ValidationError as error:
        faults: dict[object, str] = {}
        for fault in error.errors():
            key = fault["loc"][0] if fault["loc"] else ""
            where = ".".join(str(part) for part in fault["loc"] if "[" not in str(part))
            if fault["type"] == "extra_forbidden" and len(fault["loc"]) == 1:
                faults[key] = f"unknown key {key!r}. {suggest(key, schema.model_fields)}"
            elif fault["type"] == "missing":
                faults.setdefault(key, f"the key {where!r} is missing. Add it.")
            else:
                faults.setdefault(
                    key, f"{where}: {fault['msg'].removeprefix('Value error, ')}, not {brief(fault['input'])}."
                )
        raise WouldaError(f"{place}: " + " Also, ".join(faults.values())) from error

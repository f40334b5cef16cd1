"""Where finished blocks are kept: in memory, or in a folder that survives a crash.

A block's file is named after everything that its scores depend on and after its own checksum, and appears only once it
is whole. So a folder needs no journal: what is not there, or is damaged, is played again.
"""

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from woulda._base.files import Schema, read_bytes, validate
from woulda._base.saving import write_whole
from woulda.errors import WouldaError
from woulda.experiments.play import resuming
from woulda.experiments.results.blocks import Block, chain, pooled
from woulda.experiments.results.cell import Cell
from woulda.experiments.results.manifest import FORMAT, Manifest, Stretch

_NUMBERS_IN_MEMORY = 20_000_000  # enough for the curves that an experiment keeps of single runs
_BLOCK_NAME = re.compile(r"(?P<key>[0-9a-f]{20})-(?P<start>\d+)-(?P<stop>\d+)(-[0-9a-f]{16})?\.parquet")


class DamagedFile(WouldaError):
    """A file that is not as woulda wrote it."""


class Store:
    """Blocks in memory."""

    def __init__(self) -> None:
        self._blocks: dict[Cell, dict[range, Block]] = defaultdict(dict)

    def finished(self, cell: Cell) -> list[range]:
        """The runs of each of a cell's finished blocks."""
        return list(self._blocks[cell])

    def put(self, cell: Cell, block: Block) -> None:
        """Keep a block."""
        self._blocks[cell][block.runs] = block

    def get(self, cell: Cell, runs: range) -> Block:
        """One finished block."""
        return self._blocks[cell][runs]

    def scores(self, cell: Cell) -> Block | None:
        """A cell's runs from the first up to the first that is missing, or None if there are none."""
        blocks: list[Block] = []
        covered = 0
        for runs in chain(self.finished(cell), cell.runs):
            if runs.start == covered:
                blocks.append(self.get(cell, runs))
                covered = runs.stop
        return pooled(blocks) if blocks else None


class Folder(Store):
    """Blocks as Parquet files, beside their manifest. Only the first ones stay in memory too."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path = path
        self._room = _NUMBERS_IN_MEMORY
        self._files: dict[str, dict[range, Path]] = defaultdict(dict)
        for file in sorted((path / "blocks").glob("*.parquet")):
            name = _BLOCK_NAME.fullmatch(file.name)
            if name:
                self._files[name["key"]][range(int(name["start"]), int(name["stop"]))] = file
        self._checkpoints: dict[str, list[resuming.CheckpointFile]] = defaultdict(list)  # as the folder was opened
        for found in filter(None, map(resuming.CheckpointFile.at, sorted((path / "checkpoints").glob("*")))):
            self._checkpoints[found.key].append(found)

    def finished(self, cell: Cell) -> list[range]:
        return list(self._files[cell.recipe.key()])

    def put(self, cell: Cell, block: Block) -> None:
        key = cell.recipe.key()
        content = block.to_parquet()
        file = self.path / "blocks" / _block_name(key, block.runs, content)
        write_whole(file, content)
        twin = self._files[key].get(block.runs, file)  # The same agent under another label may have played it too.
        self._files[key][block.runs] = file
        if twin != file:
            _delete(twin)
        self._discard_midway(cell, block.runs)
        self._remember(cell, block)

    def _remember(self, cell: Cell, block: Block) -> Block:
        self._room -= block.numbers
        if self._room > 0:
            super().put(cell, block)
        return block

    def get(self, cell: Cell, runs: range) -> Block:
        from polars.exceptions import PanicException, PolarsError

        if runs in self._blocks.get(cell, ()):
            return super().get(cell, runs)
        self._refuse_damaged(cell.recipe.key(), runs)
        file = self._files[cell.recipe.key()][runs]
        try:
            return self._remember(cell, Block.read(file, runs))
        except (OSError, ValueError, IndexError, PolarsError, PanicException) as error:
            raise DamagedFile(f"{file} is damaged ({error}). Delete it, and run the experiment again.") from error

    def discard(self, cell: Cell) -> None:
        """Delete a cell's blocks, and then the stretch that vouched for them."""
        files = self._files.pop(cell.recipe.key(), {})
        if files:
            self.discard_summary()
            self.discard_plot()
        for file in [*files.values(), self._stretch_file(cell)]:
            _delete(file)
        self._blocks.pop(cell, None)

    def discard_damaged(self) -> list[Path]:
        """Delete each block that fails its checksum, so that it is played again, and return their files."""
        damaged = [(key, runs) for key, files in self._files.items() for runs in files if self._is_damaged(key, runs)]
        discarded = [self._files[key].pop(runs) for key, runs in damaged]
        for file in discarded:
            _delete(file)
        return discarded

    def discard_summary(self) -> None:
        """Delete `summary.csv`, before a change that it would not show if the command were stopped."""
        _delete(self.path / "summary.csv")

    def discard_plot(self) -> None:
        """Delete `plot.png`, which only the command line draws again, before results that it shows are dropped."""
        _delete(self.path / "plot.png")

    def _is_damaged(self, key: str, runs: range) -> bool:
        file = self._files[key][runs]
        if file.stem == f"{key}-{runs.start}-{runs.stop}":  # Format 1 has no checksum.
            return False
        return file.name != _block_name(key, runs, read_bytes(file))

    def _refuse_damaged(self, key: str, runs: range) -> None:
        if self._is_damaged(key, runs):
            raise DamagedFile(
                f"{self._files[key][runs]} is damaged: it fails its checksum. Run its experiment again with the same "
                "--out, which plays only these runs again."
            )

    def checkpointing(self, cell: Cell) -> resuming.Checkpointing:
        """Where a cell's runs keep their checkpoints, and those that its unfinished runs can go on from."""
        key, stretch = cell.recipe.key_of_any_length(), self.stretch(cell)
        done = chain(self.finished(cell), cell.runs)
        found = [
            file
            for file in self._checkpoints[key]
            if 0 < file.steps <= cell.steps and not any(_overlap(file.runs, runs) for runs in done)
        ]
        code = stretch.digest if stretch else ""
        folder = self.path.resolve() / "checkpoints"
        return resuming.Checkpointing(folder, key, cell.steps, code, cell.title, tuple(found), resuming.SECONDS)

    def discard_checkpoints(self, spared: Iterable[Cell]) -> None:
        """Delete all but those from which these cells can be finished, or made longer."""
        cells = {(cell.recipe.key_of_any_length(), cell.steps): cell for cell in spared}
        for path in (self.path / "checkpoints").glob("*"):
            file = resuming.CheckpointFile.at(path)
            if file is None and not path.name.endswith(".draft"):
                continue
            cell = file and cells.get((file.key, file.steps))
            if not (file and cell) or (not file.is_end and any(_overlap(file.runs, r) for r in self.finished(cell))):
                _delete(path)
        with suppress(OSError):
            (self.path / "checkpoints").rmdir()

    def _discard_midway(self, cell: Cell, runs: range) -> None:
        """Delete the checkpoints of some finished runs, but for those at their end."""
        for path in (self.path / "checkpoints").glob(f"{cell.recipe.key_of_any_length()}-{cell.steps}-*.mid"):
            if (file := resuming.CheckpointFile.at(path)) and _overlap(file.runs, runs):
                _delete(path)

    def stretch(self, cell: Cell) -> Stretch | None:
        """What a few runs of a cell came to before its first block was played, unless that is lost or damaged."""
        file = self._stretch_file(cell)
        table = _read_table(file) if file.exists() else None
        if not table or not _pop_checksum(table):
            return None
        return validate(Stretch, table, str(file))

    def save_stretch(self, cell: Cell, stretch: Stretch) -> None:
        """Keep a cell's stretch."""
        write_whole(self._stretch_file(cell), _with_checksum(stretch))

    def _stretch_file(self, cell: Cell) -> Path:
        return self.path / "stretches" / f"{cell.recipe.key()}.json"

    def manifest(self) -> Manifest | None:
        """The folder's manifest, or None where it has none. It is refused if it or one of its blocks is damaged."""
        manifest = self.read_manifest()
        if manifest is None:
            return None
        for cell in manifest.cells:
            key = cell.recipe.key()
            for runs in chain(self._files[key], cell.runs):
                self._refuse_damaged(key, runs)
        return manifest

    def read_manifest(self) -> Manifest | None:
        """The same, with no look at the blocks."""
        file = self.path / "manifest.json"
        if not file.exists():
            return None
        table = _read_table(file) or {}
        stored_format = table.get("format")
        if "checksum" not in table and isinstance(stored_format, int) and not 1 < stored_format <= FORMAT:
            intact = True  # Format 1 has no checksum, and a later one may keep it elsewhere.
        else:
            intact = _pop_checksum(table)
        if not intact and not any(self._files.values()):
            raise WouldaError(f"{file} is not a manifest of results, or is damaged. Choose another folder.")
        if not intact:
            raise DamagedFile(
                f"{file} is damaged, or was edited. Restore it, or run its experiment again with --replace "
                "(replace=True in Python), which writes a new one and reuses the finished runs."
            )
        if stored_format not in range(1, FORMAT + 1):
            raise WouldaError(f"{file} has format {stored_format!r}, and this version reads {FORMAT}. Upgrade woulda.")
        return validate(Manifest, table, str(file))

    def save_manifest(self, manifest: Manifest) -> None:
        """Replace the manifest."""
        write_whole(self.path / "manifest.json", _with_checksum(manifest))


def _overlap(some: range, others: range) -> bool:
    return some.start < others.stop and others.start < some.stop


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]


def _block_name(key: str, runs: range, content: bytes) -> str:
    """The checksum covers the rest of the name, so that no block can pass for another."""
    stem = f"{key}-{runs.start}-{runs.stop}"
    return f"{stem}-{_checksum(stem.encode() + content)}.parquet"


def _with_checksum(record: Schema) -> bytes:
    """JSON with a checksum of its values, which outlasts a change of line endings."""
    table = json.loads(record.model_dump_json())
    table["checksum"] = _checksum(json.dumps(table).encode())
    return json.dumps(table, indent=1, ensure_ascii=False).encode()


def _pop_checksum(table: dict[str, Any]) -> bool:
    """Take the checksum out of a table, and tell whether the rest matches it."""
    checksum = table.pop("checksum", None)
    return bool(checksum == _checksum(json.dumps(table).encode()))


def _read_table(file: Path) -> dict[str, Any] | None:
    try:
        table = json.loads(read_bytes(file))
    except (ValueError, RecursionError):
        return None
    return table if isinstance(table, dict) else None


def _delete(file: Path) -> None:
    try:
        file.unlink(missing_ok=True)
    except OSError as error:
        raise WouldaError(f"Cannot delete {file}: {error.strerror}. Mend that, or choose another folder.") from error


def refuse_other_results(folder: Path, owner: str) -> None:
    """Refuse a folder that holds results, unless it also holds the file `owner`, which accounts for them."""
    if not (folder / owner).exists():
        for name in ("manifest.json", "study.json", "summary.csv", "plot.png"):
            if (folder / name).exists():
                raise WouldaError(f"{folder} already holds other results ({name}). Choose another folder.")


@contextmanager
def locked(folder: Path) -> Iterator[None]:
    """Be the only writer of a folder. The operating system frees the lock if this process is killed."""
    import filelock

    lock = filelock.FileLock(folder / ".lock", timeout=0)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except filelock.Timeout as error:
        raise WouldaError(f"Another command is writing to {folder}. Wait for it, or choose another folder.") from error
    except OSError as error:
        raise WouldaError(f"Cannot write to {folder}: {error.strerror}. Choose another folder.") from error
    try:
        yield
    finally:
        lock.release()

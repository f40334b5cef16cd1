"""Where finished blocks are kept: in memory, or in a folder that survives a crash.

A block's file is named after everything that its scores depend on, and appears only once it is whole. So a folder
needs no journal: what is there is right, and what is not there is played again.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from woulda.errors import WouldaError
from woulda.experiments.results.blocks import Block, chain, pooled
from woulda.experiments.results.cell import Cell
from woulda.experiments.results.manifest import FORMAT, Manifest
from woulda.files import read_text, validate
from woulda.saving import write_whole

_NUMBERS_IN_MEMORY = 2_000_000
_BLOCK_NAME = re.compile(r"([0-9a-f]{20})-(\d+)-(\d+)\.parquet")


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
        for runs in chain(self.finished(cell), cell.runs):
            if runs.start == (blocks[-1].runs.stop if blocks else 0):
                blocks.append(self.get(cell, runs))
        return pooled(blocks) if blocks else None


class Folder(Store):
    """Blocks as Parquet files, beside their manifest. Only the first few megabytes stay in memory too."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self.path, self._room = path, _NUMBERS_IN_MEMORY
        self._ranges: dict[str, list[range]] = defaultdict(list)
        for file in (path / "blocks").glob("*.parquet"):
            if name := _BLOCK_NAME.fullmatch(file.name):
                self._ranges[name[1]].append(range(int(name[2]), int(name[3])))

    def finished(self, cell: Cell) -> list[range]:
        return self._ranges[cell.recipe.key()]

    def put(self, cell: Cell, block: Block) -> None:
        write_whole(self._file(cell, block.runs), block.to_parquet())
        self.finished(cell).append(block.runs)
        self._remember(cell, block)

    def _remember(self, cell: Cell, block: Block) -> Block:
        self._room -= (len(block.runs) + 2 * len(block.checkpoints)) * len(block.finals)
        if self._room > 0:
            super().put(cell, block)
        return block

    def get(self, cell: Cell, runs: range) -> Block:
        from polars.exceptions import PanicException, PolarsError

        if runs in self._blocks.get(cell, ()):
            return super().get(cell, runs)
        file = self._file(cell, runs)
        try:
            return self._remember(cell, Block.read(file, runs))
        except (OSError, ValueError, IndexError, PolarsError, PanicException) as error:
            raise WouldaError(f"{file} is damaged ({error}). Delete it, and run the experiment again.") from error

    def _file(self, cell: Cell, runs: range) -> Path:
        return self.path / "blocks" / f"{cell.recipe.key()}-{runs.start}-{runs.stop}.parquet"

    def manifest(self) -> Manifest | None:
        """The folder's manifest, or None where it has none."""
        file = self.path / "manifest.json"
        if not file.exists():
            return None
        try:
            table = json.loads(read_text(file))
            stored_format = table["format"]
        except (ValueError, KeyError, TypeError, RecursionError) as error:
            raise WouldaError(f"{file} is not a manifest of results ({error}). Choose another folder.") from error
        if stored_format != FORMAT:
            raise WouldaError(f"{file} has format {stored_format!r}, and this version reads {FORMAT}. Upgrade woulda.")
        return validate(Manifest, table, str(file))

    def save_manifest(self, manifest: Manifest) -> None:
        """Replace the manifest."""
        write_whole(self.path / "manifest.json", manifest.model_dump_json(indent=1).encode())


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

"""Users' classes and functions, named as `"module:name"`."""

import importlib
import sys
from pathlib import Path

from woulda.errors import WouldaError, suggest

_searched_last: list[str] = []  # the folders that were added to the end of `sys.path`


def import_named(reference: str, folder: Path | None, role: str, kind: str) -> object:
    """What a reference names. Its module is looked for in `folder` and in the working folder.

    Messages call it by its `role`, such as "agent", and its `kind`, such as "class".
    """
    module_name, _, name = reference.rpartition(":")
    module_name = module_name.removesuffix(".py")
    if not module_name:
        raise WouldaError(f"The {role} {reference!r} names no module. Write it as 'module:{name}'.")
    folders = [str(place.resolve()) for place in (folder, Path.cwd()) if place]
    sys.path[:0] = folders
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(module_name)
    except Exception as error:
        raise WouldaError(
            f"Cannot import the {role} {reference!r}: {error!r}. "
            f"Check that {module_name}.py is in {folders[0]}, and runs."
        ) from error
    finally:
        del sys.path[: len(folders)]
    _search_last(folders)
    if not hasattr(module, name):
        others = [name for name, value in vars(module).items() if callable(value)]
        raise WouldaError(f"{module_name} has no {kind} {name!r}. {suggest(name, others)}")
    return getattr(module, name)


def function_name(function: object) -> str:
    """What a function, or a reference to one, is called."""
    if isinstance(function, str):
        return function.rpartition(":")[2]
    return str(getattr(getattr(function, "func", function), "__name__", type(function).__name__))


def _search_last(folders: list[str]) -> None:
    """Keep the latest module's folders on the path, for the imports inside its functions, but shadow no library."""
    while sys.path and sys.path[-1] in _searched_last:
        _searched_last.remove(sys.path.pop())
    _searched_last[:] = [folder for folder in dict.fromkeys(folders) if folder not in sys.path]
    sys.path.extend(_searched_last)

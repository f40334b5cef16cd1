"""Results that are worked out once for a problem or a model."""

import functools
from collections.abc import Callable, Hashable
from typing import Concatenate, ParamSpec, TypeVar

Owner = TypeVar("Owner")
Result = TypeVar("Result")
Rest = ParamSpec("Rest")


def cached_in_owner(
    function: Callable[Concatenate[Owner, Rest], Result],
) -> Callable[Concatenate[Owner, Rest], Result]:
    """`functools.cache`, but kept in the first argument, as a `cached_property` is.

    So a result is freed with its owner, and goes along when that is copied or sent to a worker.
    """
    attribute = f"_{function.__module__}.{function.__qualname__}"

    @functools.wraps(function)
    def cached(owner: Owner, /, *args: Rest.args, **kwargs: Rest.kwargs) -> Result:
        results: dict[Hashable, Result] = vars(owner).setdefault(attribute, {})
        key = (*args, *kwargs.items())
        if key not in results:
            results[key] = function(owner, *args, **kwargs)
        return results[key]

    return cached

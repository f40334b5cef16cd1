"""Causal bandits and causal reinforcement learning on one structural causal model.

`__init__.pyi` lists the public names. Each is imported on its first use, so `import woulda` only registers the
Gymnasium ids, and a guard on forks.
"""

from functools import partial as _partial

import lazy_loader

from woulda._base.forking import watch as _watch_forks
from woulda.envs import catalogue_index as _catalogue
from woulda.envs.catalogue_index import register as _register
from woulda.scm_core import named_models as _named_models

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

_register()
_watch_forks()


def _catalogue_model(name: str, /, **parameters: object) -> object:
    from woulda.envs.problem import Problem

    return Problem.load(name, **parameters).scm


# `SCM.load` takes the catalogue's names. But `scm_core` lies below `envs` and may not import it, so the package's root,
# which lies above both, hands them down. This is the only call that runs against the order of the imports.
_named_models.update({name: _partial(_catalogue_model, name) for name in _catalogue.names()})

"""Causal bandits and causal reinforcement learning on one structural causal model.

`__init__.pyi` lists the public names. Each is imported on its first use, so `import woulda` only registers the
Gymnasium ids, and a guard on forks.
"""

import lazy_loader

from woulda._base.forking import watch as _watch_forks
from woulda.envs.views.registration import register as _register

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

_register()
_watch_forks()

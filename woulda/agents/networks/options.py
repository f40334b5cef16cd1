"""Options that the agents with networks share. Checking them does not import torch."""

import sys
from typing import Annotated

from pydantic import BeforeValidator


def _by_name(given: object) -> object:
    torch = sys.modules.get("torch")
    return str(given) if torch and isinstance(given, torch.device) else given


Device = Annotated[str, BeforeValidator(_by_name)]

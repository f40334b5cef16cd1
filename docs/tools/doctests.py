"""A Griffe extension that shows a docstring's doctests as code. Markdown would take `>>>` for a quotation."""

import re
from typing import Any

import griffe


class FenceDoctests(griffe.Extension):
    """Put each paragraph that starts with `>>>` into a code block."""

    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring:
            obj.docstring.value = re.sub(r"(?m)^>>> .*(\n.+)*", "```pycon\n\\g<0>\n```", obj.docstring.value)

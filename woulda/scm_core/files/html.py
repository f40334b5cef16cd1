"""A model as a notebook shows it."""

from html import escape

from woulda.scm_core.language.spelling import shown
from woulda.scm_core.model import SCM

_MOST_ROWS, _WIDTH = 40, 200


def model_html(scm: SCM) -> str:
    """Its description, its equations, and beside them its graph, if that is small enough to draw."""
    rows = [
        *((f"initial {name}", "=", source) for name, source in scm.initial.items()),
        *((name, "~", source) for name, source in scm.noise.items()),
        *((f"{name} (hidden)" if name in scm.hidden else name, "=", source) for name, source in scm.equations.items()),
        *(("given", "", evidence) for evidence in scm.evidence),
        *((f"do {name}", "=", source) for name, source in scm.interventions.items()),
        *((name, "=", value.tolist() if hasattr(value, "tolist") else value) for name, value in scm.constants.items()),
    ]
    first = rows[:_MOST_ROWS] + [("", "", f"and {len(rows) - _MOST_ROWS:,} more")] * (len(rows) > _MOST_ROWS)
    table = "".join(
        f'<tr><td style="text-align:right">{escape(name)}</td><td style="padding:0 .5em">{sign}</td>'
        f'<td style="text-align:left">{code_html(shown(source))}</td></tr>'
        for name, sign, source in first
    )
    return (
        f"<div><p><strong>{escape(scm.name)}</strong> {escape(scm.description)}</p>"
        '<div style="display:flex;flex-wrap:wrap;gap:2em;margin:.6em 0;align-items:flex-start">'
        f"<table>{table}</table><div>{scm.graph._repr_svg_() or ''}</div></div></div>"
    )


def code_html(text: str) -> str:
    """A user's text as code, cut short if it is long."""
    return f"<code>{escape(text[:_WIDTH])}{' ...' * (len(text) > _WIDTH)}</code>"

"""Lessons without marimo's server: a Jupyter notebook, and one HTML page that needs no script and no network.

marimo's own HTML loads its scripts from the internet, and its widgets are invisible in Jupyter. Here each widget is
written out as its label and its value.
"""

import ast
import html
import json
import os
import re
import subprocess
from pathlib import Path
from typing import Any

from woulda.errors import WouldaError, import_extra, suggest
from woulda.teaching.library import marimo

FORMATS = ("html", "ipynb")

_WIDGET = re.compile(r"<marimo-(?!ui-element)[\w-]++ ([^<>]*+)></marimo-[\w-]++>")
_ATTRIBUTE = re.compile(r"data-([\w-]++)='([^']*+)'")
_HOW = """*This is a [marimo](https://marimo.io) lesson, exported for Jupyter. It needs woulda with its `lessons`
extra. To move a slider or give an answer, change `value=` in its cell, and run that cell and those below it.*"""
_SET_UP = "from woulda.teaching.exports import show_widgets_in_jupyter\n\nshow_widgets_in_jupyter()"
_PAGE = """<!doctype html>
<html lang="en"><head><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<title>{title}</title>
<style>
body {{ font: 17px/1.55 system-ui, sans-serif; color: #222; max-width: 50em; margin: 2em auto; padding: 0 1em }}
section {{ margin: 1em 0; overflow-x: auto }} img {{ max-width: 100% }} h2 {{ margin: 1.2em 0 .3em }}
.paragraph {{ display: block; margin: .6em 0 }} code {{ font-size: .88em }} td, th {{ padding: .1em .6em }}
pre {{ background: #F5F6F8; padding: .7em; font-size: .85em; line-height: 1.35; white-space: pre-wrap }}
</style></head><body>
{sections}
<footer><small>To move the sliders and check your answers, run <code>woulda learn</code>.</small></footer>
</body></html>
"""


def export(notebook: Path, kind: str) -> str:
    """A marimo notebook as "ipynb" or, by running it, as "html"."""
    if kind not in FORMATS:
        raise WouldaError(f"A lesson cannot be exported as {kind!r:.60}. {suggest(kind, FORMATS)}")
    nbformat = import_extra("nbformat", "lessons", "Exporting a lesson")
    command = marimo("export", "ipynb", notebook.resolve(), "--no-sandbox")
    done = subprocess.run(command, capture_output=True, check=False, env=os.environ | {"PYTHONIOENCODING": "utf-8"})
    if done.returncode:
        raise WouldaError(f"marimo cannot read {notebook}: {done.stderr.decode(errors='replace').strip()[-500:]}")
    book = nbformat.reads(done.stdout.decode(), 4)
    if kind == "html":
        return _page(book.cells, notebook.stem)
    for cell in book.cells:
        if "mo.ui." in cell.source:
            cell.metadata.pop("jupyter", None)  # which would fold the code that the reader must edit
    book.cells[:0] = nbformat.v4.new_markdown_cell(_HOW, id="how"), nbformat.v4.new_code_cell(_SET_UP, id="set-up")
    book.metadata.kernelspec = {"name": "python3", "display_name": "Python 3", "language": "python"}
    return str(nbformat.writes(book))


def _page(cells: list[Any], name: str) -> str:
    """Run a Jupyter notebook's cells from top to bottom, and put what they show on one page."""
    import marimo as mo

    sections = []
    variables = {"__name__": "__main__"}
    for cell in cells:
        if cell.cell_type == "code" and not cell.metadata.get("jupyter", {}).get("source_hidden"):
            sections.append(f"<pre><code>{html.escape(cell.source)}</code></pre>")
        shown = _last_value(cell.source, variables) if cell.cell_type == "code" else mo.md(cell.source)
        if shown is not None:
            sections.append(still(mo.as_html(shown).text))
    body = "\n".join(f"<section>{section}</section>" for section in sections)
    heading = re.search(r"<h1[^>]*+>([^<]*+)", body)
    return _PAGE.format(title=heading[1] if heading else html.escape(name), sections=body)


def still(markup: str) -> str:
    """marimo's HTML, with each widget written out."""
    return _WIDGET.sub(lambda widget: _written_out(widget[1]), markup)


def show_widgets_in_jupyter() -> None:
    """Make Jupyter show marimo's widgets by their labels and values. An exported lesson starts with this."""
    import marimo as mo

    formatters = import_extra("IPython", "lessons", "Jupyter").get_ipython().display_formatter.formatters
    formatters["text/html"].for_type(mo.Html, lambda shown: still(shown.text))
    formatters["text/markdown"].for_type(mo.Html, lambda shown: None)


def _written_out(attributes: str) -> str:
    """One of marimo's custom elements as plain HTML. Figures come as such elements too."""
    data = {key: json.loads(html.unescape(value)) for key, value in _ATTRIBUTE.findall(attributes)}
    if "mime" in data:
        figure = json.loads(data["data"]).get("image/png", "")
        return f'<img src="{html.escape(figure)}" alt="A chart" style="width:36em;max-width:100%">'
    value = data.get("initial-value")
    steps = data.get("steps")
    if steps:  # A slider over listed values holds an index.
        value = steps[value or 0]
        data |= {"start": steps[0], "stop": steps[-1]}
    if value in (None, ""):
        value = []
    chosen = value if isinstance(value, list) else [value]
    if "options" in data:
        marks = (f"{'☑' if option in chosen else '☐'} {html.escape(str(option))}" for option in data["options"])
        setting = "<br>".join(marks)
    else:
        setting = f"<strong>{html.escape(', '.join(map(str, chosen))) or '________'}</strong>"
        if "stop" in data:
            setting += f" <small>(from {data['start']} to {data['stop']})</small>"
    return f'<div style="margin:.4em 0">{data.get("label") or ""}<div style="margin-left:1em">{setting}</div></div>'


def _last_value(source: str, variables: dict[str, Any]) -> Any:
    """Run a cell, and give what a notebook would show: its last statement's value, if that is an expression."""
    tree = ast.parse(source)
    last = tree.body.pop() if tree.body and isinstance(tree.body[-1], ast.Expr) else None
    exec(compile(tree, "<lesson>", "exec"), variables)
    if not isinstance(last, ast.Expr):
        return None
    return eval(compile(ast.Expression(last.value), "<lesson>", "eval"), variables)

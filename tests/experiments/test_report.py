import base64
import csv
import re
from pathlib import Path

import matplotlib.text
import pytest
from racing import casino  # noqa: F401

import woulda
from woulda._base import style

LABELS = ["<script>alert(1)</script>", r"$x_1$ & $\frac{$", "=1+1", "_a | b"]
pytestmark = pytest.mark.usefixtures("casino")


@pytest.fixture
def results():
    agents = [{"name": "random", "label": label} for label in LABELS]
    return woulda.run({"name": "casino.toml", "label": "<i>$p^$"}, agents, runs=4, steps=10, out="out")


def test_labels_stay_text_in_every_export(results, cli):
    names = ["page.html", "table.csv", "table.md", "table.tex", "plot.png", "plot.svg", "plot.pdf"]
    assert cli("report", "out", *(word for name in names for word in ("-o", name))).status == 0
    page, table, markdown, latex = (Path(name).read_text(encoding="utf-8") for name in names[:4])
    for html in (page, results._repr_html_(), markdown):
        assert "<script" not in html and "<i>" not in html and "&lt;script&gt;" in html
    assert {row["agent"] for row in csv.DictReader(table.splitlines())} == {*LABELS} - {"=1+1"} | {"'=1+1"}
    assert r"\_a \| b" in markdown
    assert r"\$x\_1\$ \& \$\textbackslash{}frac\{\$" in latex
    assert [Path(name).read_bytes()[:4] for name in names[4:]] == [b"\x89PNG", b"<?xm", b"%PDF"]


def test_labels_stay_text_in_a_plot(results):
    figure = results.plot()
    assert [text.get_text().replace(r"\$", "$") for text in figure.legends[0].texts] == LABELS
    assert not any(matplotlib.cbook.is_math_text(text.get_text()) for text in figure.findobj(matplotlib.text.Text))


def test_the_page_is_self_contained(cli):
    woulda.run("casino.toml", ["thompson", "natural"], runs=4, steps=10, seed=5, out="out")
    cli("report", "out")
    page = Path("out/report.html").read_text(encoding="utf-8")
    graph, plot = re.findall(r'src="([^"]*)"', page)
    assert all(b"<svg" in base64.b64decode(one.removeprefix("data:image/svg+xml;base64,")) for one in (graph, plot))
    assert re.search(r">0\.15<.*>0\.3<.*>0\.45<", page)
    assert all(link.startswith("data:") for link in re.findall(r'href="([^"]*)"', page))


def test_an_agent_keeps_its_look_from_plot_to_plot():
    def looks(agents):
        lines = woulda.run("casino.toml", agents, runs=2, steps=5).plot().axes[0].lines
        return {line.get_label(): (line.get_color(), line._unscaled_dash_pattern) for line in lines}

    first, second = looks(["random", "natural", "thompson"]), looks(["thompson", "random"])
    assert second.items() <= first.items()
    assert first["random"] != first["natural"] != first["thompson"]
    assert first["random"][0] == style.colour("random")


def test_wrong_requests_name_the_choices(results, cli):
    assert "'.html'" in cli("report", "out", "-o", "page.htm").err
    assert "Did you mean 'reward'" in cli("report", "out", "--metric", "rewards").err
    assert "no manifest.json" in cli("report", ".").err

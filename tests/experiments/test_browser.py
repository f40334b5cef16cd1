"""The report as a browser lays it out and paints it."""

import itertools
from pathlib import Path

import pytest
from browsing import PROGRAM, browser
from racing import Broken

import woulda

# Each text or picture that leaves the window or its table's frame, and each text that is too faint for WCAG AA.
FAULTS = """(() => {
  const light = colour => colour.match(/[\\d.]+/g).slice(0, 3).map(part => ((part / 255 + 0.055) / 1.055) ** 2.4)
    .reduce((sum, part, index) => sum + part * [0.2126, 0.7152, 0.0722][index], 0.05);
  const ground = one => {
    const colour = getComputedStyle(one).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? ground(one.parentElement) : colour;
  };
  return [...document.querySelectorAll("body *")].filter(one => one.checkVisibility()).flatMap(one => {
    const box = one.getBoundingClientRect(), ratio = light(getComputedStyle(one).color) / light(ground(one));
    return [
      (box.left < 0 || box.right > innerWidth || one.scrollWidth > one.clientWidth + 3) && "cut off",
      one.textContent.trim() && Math.max(ratio, 1 / ratio) < 4.5 && "faint",
      one.tagName === "IMG" && !one.naturalWidth && "broken",
    ].filter(Boolean).map(fault => `${fault}: ${one.outerHTML.slice(0, 80)}`);
  });
})()"""
HIDDEN_CELLS = "[...document.querySelectorAll('td')].filter(one => one.textContent && !one.checkVisibility()).length"


@pytest.mark.skipif(not PROGRAM, reason="there is no Chromium on the PATH")
@pytest.mark.filterwarnings("ignore:Glyph")  # where the machine has no Chinese font
def test_all_of_the_page_is_visible_at_both_widths_and_in_both_themes(tmp_path):
    labels = [(f"agent {n} with a long account of its prior " * 4)[: 50 + 15 * n] for n in range(6)]
    labels += ["汤普森采样" * 10, "unbroken_" * 13]
    agents = [{"name": "thompson", "intent": n % 2 == 0, "label": label} for n, label in enumerate(labels)]
    page = Path(tmp_path, "report.html")
    woulda.run("greedy-casino", [*agents, Broken], runs=4, steps=20).report(page)
    with browser(tmp_path / "profile") as tab:
        for width, theme in [*itertools.product([1280, 390], ["light", "dark"]), (1280, "forced")]:
            tab.open(page, width, theme)
            assert tab.evaluate("innerWidth") == width
            assert (tab.evaluate(FAULTS), tab.evaluate(HIDDEN_CELLS)) == ([], 0), (width, theme)
            assert (tab.picture("h1").mean() < 128) == (theme != "light")
            for picture in map(tab.picture, [".graph img", ".plot img"]):
                shades = picture.mean(axis=2)[6:-6, 6:-6]
                assert (shades > 240).mean() > 0.5 and (shades < 128).mean() > 0.003, (width, theme)

"""An episode as an animated GIF, written by Pillow, so that it needs no system package."""

import base64
import functools
import io
import os
from dataclasses import dataclass
from pathlib import Path

import matplotlib
import numpy as np
from PIL import Image, ImageDraw, ImageFont

from woulda._base import style
from woulda._base.arrays import Array
from woulda._base.printing import number
from woulda._base.saving import write_whole
from woulda.envs.episodes import Episodes
from woulda.envs.naming import written
from woulda.envs.policies import PolicyLike, policy_for
from woulda.envs.problem import Problem
from woulda.envs.rollout import rollout
from woulda.envs.simulator import Options
from woulda.errors import WouldaError, whole
from woulda.scm_core.language.expression import previous
from woulda.scm_core.noise import resolve_seed

_FRAMES_IN_A_FILM = 500
_SIDE = 320  # pixels
_MARGIN = 10
_TRACES_IN_A_FRAME = 6
_STEP_MS = 400
_FILM_MS = 12_000
_LAST_MS = 1500


@dataclass(frozen=True, repr=False)
class Animation:
    """The `frames` of one episode, and its `score`. It plays in a notebook."""

    frames: list[Image.Image]
    score: float

    @functools.cached_property
    def gif(self) -> bytes:
        """The file's content. It loops, after a pause on the last frame."""
        first, *rest = (frame.quantize(128, Image.Quantize.FASTOCTREE) for frame in self.frames)
        step_ms = max(40, min(_STEP_MS, _FILM_MS // len(self.frames)))
        durations = [step_ms] * len(rest) + [_LAST_MS]
        file = io.BytesIO()
        first.save(file, "GIF", save_all=True, append_images=rest, duration=durations if rest else _LAST_MS, loop=0)
        return file.getvalue()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write it to a file.

        Args:
            path: A name that ends in `.gif`.
        """
        if Path(path).suffix.lower() != ".gif":
            raise WouldaError(f"Cannot write an animation to {path}. End the name with .gif.")
        write_whole(Path(path), self.gif)

    def _repr_html_(self) -> str:
        return (
            f'<img alt="One episode, step by step" src="data:image/gif;base64,{base64.b64encode(self.gif).decode()}">'
        )

    def __repr__(self) -> str:
        return f"<Animation: {len(self.frames)} frames, return {self.score:.4g}>"


def animate(
    problem: Problem | str | os.PathLike[str],
    policy: PolicyLike = "natural",
    *,
    seed: int | None = None,
    steps: int = 100,
) -> Animation:
    """Film one episode, hidden causes included.

    Frames are the problem's own pictures or text if it has any, and otherwise its variables over time.

    Args:
        problem: A sequential problem, its name in the catalogue, or its file.
        policy: What plays, in any form that `collect` takes.
        seed: The seed of the exogenous noise. Two policies with one seed meet the same noise.
        steps: The most steps to show.

    Returns:
        An animation that plays in a notebook, and has `save`.

    Examples:
        >>> animate("windy-grid", seed=0, steps=3)
        <Animation: 4 frames, return -0.3>
    """
    problem = Problem.load(problem)
    if problem.roles.decisions:
        raise WouldaError(f"The variables of {problem.name!r} take one value in an episode. Draw one with `replay`.")
    if not problem.sequential:
        raise WouldaError(f"An episode of {problem.name!r} is a single step. Animate a sequential problem.")
    steps = whole("steps", steps, _FRAMES_IN_A_FILM)
    read = policy_for(policy, problem.arms, problem.observations, intent=problem.reveals_intent)
    names = tuple(dict.fromkeys(["t", *map(previous, problem.scm.carried), *problem.scm.noise, *problem.scm.equations]))
    episode = rollout(problem, read, [0], resolve_seed(seed), Options(record=names, time_limit=steps))
    scores = np.cumsum(episode.steps.reward * problem.discount**episode.steps.t)
    actions = written(problem.arms, episode.steps.action).to_list()
    shown = [number(action) if isinstance(action, float) else action for action in actions]
    captions = [
        f"step {t + 1}: {action!s:.24}\nreturn so far: {number(before)}"
        for t, (action, before) in enumerate(zip(shown, [0.0, *scores], strict=False))
    ]
    captions.append(f"{'ended' if episode.steps.terminated[-1] else 'stopped'}\nreturn: {number(scores[-1])}")
    scenes = _scenes(problem, episode) if problem.hooks.picture or problem.hooks.text else _traces(problem, episode)
    return Animation(_captioned(scenes, captions), float(scores[-1]))


def _scenes(problem: Problem, episode: Episodes) -> list[Image.Image]:
    """The problem's own drawing before each action, and after the last."""
    rows = [{name: values[t] for name, values in episode.recorded.items()} for t in range(episode.rows)]
    rows.append(rows[-1] | {previous(name): rows[-1][name] for name in problem.scm.carried})
    if problem.hooks.picture:
        return [_fitted(problem.hooks.picture(row)) for row in rows]
    assert problem.hooks.text
    return [_written(problem.hooks.text(row), 18) for row in rows]


def _fitted(pixels: Array) -> Image.Image:
    image = Image.fromarray(np.asarray(pixels, np.uint8))
    scale = max(1, round(_SIDE / max(image.size)))
    return image.resize((image.width * scale, image.height * scale), Image.Resampling.NEAREST)


def _traces(problem: Problem, episode: Episodes) -> list[Image.Image]:
    """Some variables over time, drawn once and uncovered step by step."""
    roles = problem.roles
    scm = problem.scm
    wanted = dict.fromkeys([*roles.targets[:1], roles.reward, *scm.carried, *scm.noise, *scm.equations])
    names = [name for name in wanted if episode.recorded[name].ndim == 1][:_TRACES_IN_A_FRAME]
    figure, panels = style.panels(len(names), columns=1, size=(5.2, 0.8))
    steps = episode.rows
    for axes, name in zip(panels, names, strict=True):
        values = episode.recorded[name]
        hidden = name not in scm.observed
        heights = [style.plain(value, 12) for value in values] if values.dtype.kind == "U" else list(values * 1.0)
        axes.step(
            range(steps + 1), [*heights, heights[-1]], where="post", color=style.VERMILION if hidden else style.BLUE
        )
        label = style.plain(name, 14)
        axes.set_ylabel(f"{label}\n(hidden)" if hidden else label, rotation=0, ha="right", va="center")
        axes.set_xlim(0, steps)
        axes.margins(y=0.15)
        axes.tick_params(labelbottom=axes is panels[-1])
    whole = Image.open(io.BytesIO(style.render(figure, ".png", dpi=100))).convert("RGB")
    scenes = [whole.copy() for _ in range(steps + 1)]
    for left, bottom, right, top in (axes.get_position().extents * np.tile(whole.size, 2) for axes in panels):
        for t, scene in enumerate(scenes[:-1]):
            edge = left + (right - left) * (t + 1) / steps
            ImageDraw.Draw(scene).rectangle(
                (edge + 1, whole.height - top, right + 2, whole.height - bottom - 2), "white"
            )
    return scenes


@functools.cache
def _font(size: int) -> ImageFont.FreeTypeFont:
    return ImageFont.truetype(Path(matplotlib.get_data_path(), "fonts", "ttf", "DejaVuSansMono.ttf"), size)


def _written(text: str, size: int) -> Image.Image:
    lines = "\n".join(line[:120] for line in text.splitlines()[:120])
    *_, width, height = ImageDraw.Draw(Image.new("RGB", (1, 1))).multiline_textbbox((0, 0), lines, _font(size))
    image = Image.new("RGB", (int(width) + 1, int(height) + 1), "white")
    ImageDraw.Draw(image).multiline_text((0, 0), lines, style.BLACK, _font(size))
    return image


def _captioned(scenes: list[Image.Image], captions: list[str]) -> list[Image.Image]:
    """Frames of one size, each a scene above its caption."""
    texts = [_written(caption, 14) for caption in captions]
    width = max(image.width for image in (*scenes, *texts))
    above = max(image.height for image in scenes)
    below = max(image.height for image in texts)
    frames = [Image.new("RGB", (width + 2 * _MARGIN, above + below + 3 * _MARGIN), "white") for _ in scenes]
    for frame, scene, text in zip(frames, scenes, texts, strict=True):
        frame.paste(scene, (_MARGIN, _MARGIN))
        frame.paste(text, (_MARGIN, above + 2 * _MARGIN))
    return frames

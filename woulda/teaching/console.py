"""`play`: a game's dialogue, through `input` and `print`, which terminals and notebooks both have."""

import os
import re
import secrets
import signal
import sys
from collections.abc import Iterable

from woulda._base.printing import number
from woulda.envs.problem import Problem
from woulda.errors import WouldaError, listing, printable, suggest
from woulda.scm_core.noise import resolve_seed
from woulda.teaching.game import GameSession, assignments, counted_rounds

_SETTING = re.compile(r"\s*+([^=,]++)=\s*+([^\s,]++)\s*+,?")
_QUIT = ("q", "quit", "exit")
_HELP = ("?", "help")
_GUT = ("g", "gut")
_NOTHING = ("nothing", "none", "do()")


def play(
    problem: Problem | str | os.PathLike[str],
    rounds: int | None = None,
    *,
    seed: int | None = None,
    choices: Iterable[object] | None = None,
) -> GameSession:
    """Play a finite problem by hand, and then see the optima, other play with the same noise, and the hidden causes.

    The casinos are those of Bareinboim, Forney and Pearl (2015), "Bandits with Unobserved Confounders".

    Args:
        problem: A problem with finitely many actions, its name in the catalogue, or its file.
        rounds: How many choices in a bandit (20 by default), or episodes in a sequential problem (1 by default).
        seed: The seed of the exogenous noise. By default a fresh one, which the report names.
        choices: What to play, as if typed. Nothing is then asked or printed.

    Returns:
        The game, with its `score`, `table()`, `same_luck()` and `report()`.

    Examples:
        >>> game = play("inevitable-regret", seed=0, choices=["gut"] * 3)
        >>> game.score, game.same_luck()["the best policy"]
        (0.0, 3.0)
    """
    loaded = Problem.load(problem)
    game = GameSession(loaded, rounds, secrets.randbelow(100_000) if seed is None else resolve_seed(seed))
    if choices is None:
        _converse(game)
        print(f"\n{game.report()}")
    else:
        for choice in choices:
            game.choose(read_choice(game, str(choice)))
    return game


def read_choice(game: GameSession, typed: str) -> int:
    """The action that a player means: by its value, the start of its label, `gut`, or settings such as `X=1 Z=0`."""
    arm = _meant(game, typed.strip())
    game.require_allowed(arm)
    return arm


def _meant(game: GameSession, text: str) -> int:
    if game.problem.arms.optional:
        return 0 if text.lower() in _NOTHING else _read_settings(game, text)
    if text.lower() in _GUT and game.gut is not None and not _matches(text, game.labels, whole=True):
        return game.gut
    if _matches(text, game.labels, whole=True):
        return _pick(text, game.labels)
    return game.allowed[_pick(text, _offered(game))]


def _offered(game: GameSession) -> list[str]:
    labels = game.labels
    return [labels[arm] for arm in game.allowed]


def _matches(text: str, labels: list[str], whole: bool = False) -> list[int]:
    """The labels that are this text; failing that, that are it in another case; failing that, words that start so."""
    found = [place for place, label in enumerate(labels) if label == text]
    found = found or [place for place, label in enumerate(labels) if label.lower() == text.lower()]
    if found or whole or not text[:1].isalpha():
        return found
    return [place for place, label in enumerate(labels) if label.lower().startswith(text.lower())]


def _pick(text: str, labels: list[str]) -> int:
    found = _matches(text, labels)
    if len(found) > 1:
        raise WouldaError(f"{text!r:.60} could be {listing(labels[place] for place in found)}. Type more of it.")
    if not found:
        raise WouldaError(f"{text!r:.60} is not a choice. {suggest(text, labels)}")
    return found[0]


def _read_settings(game: GameSession, text: str) -> int:
    arms = game.problem.arms
    settings = {}
    start = 0
    inner = text[3:-1] if text.startswith("do(") and text.endswith(")") else text
    while found := _SETTING.match(inner, start):
        name = arms.targets[_pick(found[1].strip(), list(arms.targets))]
        if name in settings:
            raise WouldaError(f"That sets {name} twice. Give it one value.")
        values = arms.values[name].tolist()
        settings[name] = values[_pick(found[2], [str(value) for value in values])]
        start = found.end()
    if not settings or start < len(inner):
        raise WouldaError(f"Cannot read {text!r:.60}. {_how(game)}")
    most = game.problem.roles.max_targets
    if most and len(settings) > most:
        raise WouldaError(f"That sets {len(settings)} variables. Set at most {most}.")
    return arms.index(**settings)


def _how(game: GameSession) -> str:
    arms = game.stage.arms
    if arms.optional:
        if game.problem.masked:
            return f"Type one of {listing(_offered(game))}."
        example = game.labels[-1].removeprefix("do(").removesuffix(")")
        return f"Set some of {listing(arms.targets)} by typing, say, {example:.60}; or type nothing, as a word."
    follow = ", or g to follow your gut" if game.problem.reveals_intent else ""
    return f"Choose {arms.targets[0]} by typing one of {listing(_offered(game))}{follow}."


def _converse(game: GameSession) -> None:
    """Ask until the game is over or the player leaves. A notebook that has no keyboard raises NotImplementedError."""
    if sys.platform != "win32":
        signal.siginterrupt(signal.SIGINT, True)  # Once polars is imported, Ctrl-C would not break into `input`.
    problem = game.problem
    length = counted_rounds(game.rounds)
    limit = problem.horizon or problem.time_limit
    if problem.roles.decisions:
        length += f" of {limit} decisions"
    elif problem.sequential and limit:
        length += f" of at most {limit} steps"
    print(printable(f"{problem.name}: win as much {problem.roles.reward} as you can in {length}."))
    how = "" if _choices_change(problem) else f"{_how(game)} "
    print(printable(f"{how}Type q to stop early and see your score."))
    try:
        while not game.over:
            arm = _ask(game)
            if arm is None:
                return
            move = game.choose(arm)
            if problem.roles.decisions and game.t:  # The reward comes with the last.
                continue
            seen = f" ({assignments(move.feedback)})" if move.feedback else ""
            ended = " The round is over." if problem.sequential and not game.t else ""
            print(printable(f"You got {number(move.reward)}{seen}. Your score is {number(game.score)}.{ended}"))
    except (EOFError, KeyboardInterrupt, NotImplementedError):
        print("\nStopped.")


def _choices_change(problem: Problem) -> bool:
    """Whether each step must list its own."""
    return problem.masked or bool(problem.roles.decisions)


def _ask(game: GameSession) -> int | None:
    """The next action, or None to stop. A slip costs no turn."""
    step = f", step {game.t + 1}" if game.problem.sequential else ""
    if game.problem.roles.decisions:
        step = f", decision {game.t + 1} of {game.problem.horizon}: {printable(game.stage.arms.targets[0])}"
    print(f"\nRound {game.finished_rounds + 1} of {game.rounds}{step}")
    for line in game.scene.splitlines():
        print(printable(line))
    if _choices_change(game.problem):
        print(printable(_how(game)))
    gut = "" if game.gut is None else f"Your gut says {game.labels[game.gut]}. "
    while True:
        text = input(printable(f"{gut}Your choice: ")).strip()
        is_label = _matches(text, game.labels, whole=True)
        if text.lower() in _QUIT and not is_label:
            return None
        try:
            if is_label or (text and text.lower() not in _HELP):
                return read_choice(game, text)
            print(printable(_how(game)))
        except WouldaError as error:
            print(printable(str(error)))

"""What a player is told when the game ends."""

import math
import textwrap

from woulda._base.printing import frame, number, to_terminal
from woulda.errors import listing, printable
from woulda.teaching.game import Game

_MOST_STEPS, _MOST_EQUATIONS, _MOST_EDGES = 30, 8, 20
_WIDTH = 100


def debrief(game: Game) -> str:
    """The score beside the three optima, other play on the same luck, and the hidden causes."""
    if not game.moves:
        return "You made no choice, so there is nothing to score."
    again = f"The seed {game.seed} brings the same luck again."
    return "\n\n".join([_optima(game), _same_luck(game), _steps(game), _causes(game), again])


def _paragraph(text: str) -> str:
    return textwrap.fill(printable(text), _WIDTH, max_lines=6, placeholder=" ...")


def _optima(game: Game) -> str:
    problem, optimum, rounds = game.problem, game.problem.optimum, game.moves[-1].episode + 1
    said = f"You scored {number(game.score)} in {rounds} round{'s' * (rounds > 1)}"
    said += f", with each step worth {problem.discount:g} of the one before" * (
        problem.sequential and problem.discount < 1
    )
    said += (
        "." if rounds == game.finished_rounds else ". You left the last one early, and the optima are for whole rounds."
    )
    if problem.roles.action:
        ways = "following the gut", "the best policy that ignores the gut", "the best policy that uses the gut"
    else:
        ways = "setting nothing", "the best policy", "the same: there is no gut feeling"
    rows = [{"play": "you", "per round": game.score / rounds}]
    for kind, way in zip(("observational", "interventional", "counterfactual"), ways, strict=True):
        if math.isfinite(value := getattr(optimum, kind)):
            rows.append({"play": f"{way} ({kind})", "per round": value})
    kind = "" if optimum.kind == "exact" else f" ({optimum.kind})"
    note = (
        f"The optima{kind} are averages over all luck, and your score is not."
        if len(rows) > 1
        else "No optimum is known."
    )
    return f"{_paragraph(said)}\n\n{to_terminal(frame(rows))}\n{_paragraph(f'{note} {optimum.note}')}"


def _same_luck(game: Game) -> str:
    rows = [{"play": way, "score": score} for way, score in game.same_luck().items()]
    return f"On the very same luck:\n\n{to_terminal(frame(rows))}"


def _steps(game: Game) -> str:
    which = f"Your last {_MOST_STEPS} steps" if len(game.moves) > _MOST_STEPS else "Step by step"
    return f"{which}, with what other choices would have paid:\n\n{to_terminal(game.table(_MOST_STEPS))}"


def _causes(game: Game) -> str:
    problem, scm = game.problem, game.problem.scm
    said = f"Hidden from you: {listing(game.hidden)}." if game.hidden else "Here is the model that you played."
    names = dict.fromkeys([*problem.roles.targets, problem.roles.reward, *scm.equations])
    sources = {name: scm.equations.get(name) for name in list(names)[:_MOST_EQUATIONS]}
    lines = [f"{name} = {source}" for name, source in sources.items() if isinstance(source, str)]
    edges = scm.graph.statements()
    lines.append("graph: " + "; ".join(edges[:_MOST_EDGES]) + " ..." * (len(edges) > _MOST_EDGES))
    equations = textwrap.indent("\n".join(map(_paragraph, lines)), "  ")
    return "\n".join([_paragraph(said), equations, *map(_paragraph, scm.description.splitlines()[:3])])

"""Fuzz one of the parsers with atheris. Every input must give a result or a `WouldaError`, and quickly.

    python fuzz/run.py TARGET [CPU_SECONDS]

It starts from the bundled models and studies, prints one input for each kind of fault, and fails if there is any.
"""

import contextlib
import os
import re
import sys
import tempfile
import time
import traceback
import warnings
from pathlib import Path

import atheris

PARSERS = ["language", "files", "bif", "queries", "inversion", "graphs", "base", "model", "transforms"]
with atheris.instrument_imports(include=[f"woulda.scm_core.{name}" for name in PARSERS] + ["woulda.envs.roles"]):
    import woulda
    from woulda import SCM, Graph, Problem, WouldaError
    from woulda._base.files import read_toml
    from woulda.experiments.runner.experiment import Experiment
    from woulda.experiments.runner.grid import spread
    from woulda.scm_core.queries import importance
    from woulda.scm_core.queries.methods import ask

SLOW_SECONDS = 3
# Instrumented code leaks memory with every batch, which impossible evidence would exhaust.
importance._ATTEMPTS_A_SAMPLE = 1
PACKAGE = Path(woulda.__file__).parent
MODEL_FILES = [*PACKAGE.glob("envs/catalogue/*/*.toml"), *PACKAGE.glob("scm_core/textbook/*.toml")]
EQUATIONS = {"Z": "normal(0, 1)", "X": "bernoulli(0.5)", "D": "categorical([0.2, 0.8])", "Y": "bernoulli(p[D][X])"}
FIELDS = {"constants": {"p": [[0.1, 0.5], [0.4, 0.2]]}, "values": {"D": ["low", "high"]}}
MODEL = SCM(equations={**EQUATIONS, "W": "2 * Z + X + uniform(0, 1)", "L": "[X, Y]"}, **FIELDS)
EXPRESSIONS = [
    "normal(Z, 1 + X, shape=[2])[Y] ** 2 // 3 % 2", "'a' if D < 'high' and not X ^ Y else 'b'", "max(p[X]) | 1",
    "gumbel_max([sigmoid(Z), 1 - sigmoid(Z)])", "clip(log(abs(`Z`)), -1e3, 0 < uniform(a=0, b=X) <= 1) / -exp(Y)",
]  # fmt: skip
QUERIES = [
    "P(Y=1, D | do(X=0), Z > 0)", "E[Y[X=1, D=D[X=0]] - Y[X=0] | D=low]", "Var[2 * Z - 1 | W=1.5, L[0]=1]",
    "P(0 < W < 1 or `D`>='high' | do(X=bernoulli(0.5), Z=Z + 1))", "E[p[D][X] / 2 if Y else exp(Z) | X != Y]",
]  # fmt: skip
GRAPHS = [
    'X <- Z -> Y; X <-> Y\nprev(Y) -> "a, \\"b" # note\nx_{1} [u] // note',
    'strict digraph G { edge [dir=both]; a:n -> subgraph s { b, "c" + "d" } [arrowtail=none] 0 [label=<<b>x</b>>] }',
    'dag { bb="0,1" U [latent,pos="1,2"] U -> {X Y} /* note */ X <-> Z <- Y }',
]
NETWORK = """network "n" { property a = b; } // note
variable a { type discrete [ 2 ] { 0, 1 }; } /* note */
variable b { type discrete [ 3 ] { <5, "x y", A/B }; }
probability ( a ) { table 0.3, 0.7; }
probability ( b | a ) { (0) 0.1, 0.2, 0.7; default 1 0 0; }
"""


def saved(text: str, name: str) -> Path:
    Path(name).write_text(text, encoding="utf-8")
    return Path(name)


def expression(text: str) -> None:
    ask(SCM(equations={**EQUATIONS, "V": text}, **FIELDS), "P(V = V)", 300, 0, once=True)


def query(text: str) -> None:
    str(ask(MODEL, text, 300, 0, once=True))


def graph(text: str) -> None:
    parsed = Graph.parse(text)
    assert Graph.parse(str(parsed)) == parsed


def bif(text: str) -> None:
    SCM.load(saved(text, "network.bif")).save("copy.toml")
    try:
        SCM.load("copy.toml")
    except WouldaError as error:
        raise AssertionError("a saved network does not load") from error


def model(text: str) -> None:
    load = Problem.load if "[problem]" in text else SCM.load
    load(saved(text, "model.toml"))


def experiment(text: str) -> None:
    spread(Experiment.parse(read_toml(saved(text, "experiment.toml"))))


def contents(paths: list[Path]) -> list[str]:
    """The small ones among some files, without their prose."""
    texts = (re.sub(r'(?s)description = """.*?"""|#[^\n]*', "", path.read_text(encoding="utf-8")) for path in paths)
    return [text for text in texts if len(text) < 1200]


TARGETS = {
    "expression": (expression, EXPRESSIONS),
    "query": (query, QUERIES),
    "graph": (graph, GRAPHS),
    "bif": (bif, [NETWORK]),
    "model": (model, contents(MODEL_FILES)),
    "experiment": (experiment, contents([*PACKAGE.glob("experiments/studies/*.toml")])),
}


def main(name: str, seconds: str = "40") -> None:
    target, seeds = TARGETS[name]
    folder = tempfile.TemporaryDirectory()
    os.chdir(folder.name)
    Path("corpus").mkdir()
    for number, seed in enumerate(seeds):
        saved(seed, f"corpus/{number}")
        with contextlib.suppress(WouldaError):
            target(seed)  # What it imports on first use is not counted as slow.
    deadline = time.process_time() + float(seconds)
    faults = set()
    tried = 0
    words = {word for seed in seeds for word in re.findall(r"[\w.]+|\[+|\S", seed)} | {"1e308", "nan", "9" * 19, "[]"}
    saved("".join('"' + "".join(f"\\x{byte:02x}" for byte in word.encode()) + '"\n' for word in words), "words")
    warnings.simplefilter("error", RuntimeWarning)

    def attempt(data: bytes) -> None:
        nonlocal tried
        tried += 1
        text = data.decode(errors="ignore")
        start = time.process_time()
        fault = None
        try:
            target(text)
        except WouldaError:
            pass
        except Exception as error:
            stack = traceback.extract_tb(error.__traceback__)
            frames = [frame for frame in stack if "site-packages" not in frame.filename]
            fault = f"{type(error).__name__} at {frames[-1].filename}:{frames[-1].lineno}"
        if time.process_time() - start > SLOW_SECONDS:
            fault = "slow"
        if fault and fault not in faults:
            faults.add(fault)
            print(f"{fault}\n  {text!r}", flush=True)
        if time.process_time() > deadline:
            print(f"{name}: {tried:,} inputs, {len(faults)} kinds of fault", flush=True)
            os.chdir(PACKAGE)
            folder.cleanup()
            os._exit(bool(faults))  # libFuzzer has no other way out that counts CPU time.

    atheris.Setup([sys.argv[0], "corpus", "-dict=words", "-max_len=2000", "-timeout=30", "-verbosity=0"], attempt)
    atheris.Fuzz()


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3) or sys.argv[1] not in TARGETS:
        sys.exit(f"{__doc__}\nTargets: {', '.join(TARGETS)}")
    main(*sys.argv[1:])

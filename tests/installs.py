"""Install woulda as users do, each time into a new environment, and use it: `python tests/installs.py [PYTHON ...]`.

The wheel and each extra alone are tried on this Python, as are the oldest dependencies that are declared. The git URL
of the last commit is tried on every Python that is named. It needs uv, which alone can resolve to the oldest.
"""

import os
import subprocess
import sys
import tempfile
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
CORE = """
woulda run mabuc-2015 --runs 20 --out out && woulda report out
woulda query greedy-casino "P(Y[X=0]=1 | X=1)" | grep 0.45
woulda show pomis-3 -o graph.png && woulda sample linear-pair -o rows.csv && woulda learn | grep casino
woulda collect greedy-casino --policy uniform -o log.csv
woulda evaluate log.csv --action X --reward Y --policy always:1 && woulda fit log.csv --graph "X -> Y" -o fit.toml
woulda collect medical -n 50 -o episodes.csv && woulda replay medical episodes.csv --at 0=1
python -c "import gymnasium as g; e = g.make_vec('woulda:woulda/WindyCartpole-v0', 2); e.reset(); e.step([0, 1])"
python -c "import importlib.util as u; assert not u.find_spec('torch')"
"""
TORCH = f'"{sys.executable}" -m pip --python venv install -q --no-compile torch==2.13.0 && '  # it has a CPU build
RACE = "python -c \"import woulda; print(woulda.run('{}', '{}', runs=1, steps={}))\""
EXTRAS = {
    "bounds": """python -c "import woulda
model = woulda.SCM(noise={'U': 'bernoulli(0.5)'}, equations={
    'X': 'bernoulli(0.2 + 0.6 * U)', 'M': 'bernoulli(0.1 + 0.7 * X)', 'Y': 'bernoulli(0.1 + 0.3 * M + 0.5 * U)'})
assert model.graph.bounds('P(Y[X=1]=1, Y[X=0]=0)', model).sharp" """,
    "cevae": """python -c "import woulda
rows = {'x': [0, 1, 2] * 100, 'a': [0, 1] * 150, 'y': [0, 1, 1, 0, 1] * 60}
print(woulda.evaluate(rows, 'always:1', estimators=['cevae'], action='a', reward='y', context='x'))" """,
    "cluster": """python -c "import distributed, woulda
with distributed.LocalCluster(n_workers=1, host='127.0.0.1', dashboard_address=None) as cluster:
    print(woulda.run('greedy-casino', 'random', runs=4, steps=8, cluster=cluster.scheduler_address))" """,
    "deep": RACE.format("greedy-casino", "ppo", 128),
    "discover": "woulda sample ice-cream -n 500 -o rows.csv && woulda discover rows.csv --test kci",
    "environments": " && ".join(
        RACE.format(f"woulda/Windy{task}-v0", "natural", 8) for task in ("MiniGrid", "InvertedPendulum")
    ),
    "lessons": "woulda learn 9 --export html && woulda learn 9 --export ipynb",
    "minari": """export MINARI_DATASETS_PATH=$PWD/sets && woulda collect treatment-regime -n 5 --minari woulda/regime-v0
python -c "import minari; minari.load_dataset('woulda/regime-v0').recover_environment().reset()" """,
    "tensorboard": "woulda run mabuc-2015 --runs 2 --steps 10 --tensorboard boards && ls boards",
}


def works(title, python, install, use, cache):
    with tempfile.TemporaryDirectory() as folder:
        script = f'"{python}" -m venv --without-pip venv\n. venv/bin/activate\nset -x\n{install}\n{use}'.replace(
            " && ", "\n"
        )
        environment = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
        environment |= {"NUMBA_CACHE_DIR": cache}
        done = subprocess.run(["sh", "-ec", script], cwd=folder, env=environment, capture_output=True, text=True)
    print(f"FAILED {title}\n{done.stderr[-2000:]}" if done.returncode else f"ok     {title}", flush=True)
    return not done.returncode


def main(pythons):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    assert declared.keys() - {"dev"} == EXTRAS.keys()
    with tempfile.TemporaryDirectory() as folder:
        subprocess.run(["uv", "build", "-q", "--wheel", "-o", folder, ROOT], check=True)
        (wheel,) = Path(folder).glob("*.whl")
        here, pip, oldest = (
            sys.executable,
            "uv pip install -q",
            f'--resolution lowest-direct -r "{ROOT}/pyproject.toml"',
        )
        cases = [
            ("the wheel", here, f'{pip} "{wheel}"', CORE),
            ("the oldest dependencies", here, f'{pip} {oldest} && {pip} --no-deps "{wheel}"', CORE),
            *((f"git, on {python}", python, f'{pip} "git+{ROOT.as_uri()}"', CORE) for python in pythons),
        ]
        for extra, use in EXTRAS.items():
            first = TORCH * (extra in ("cevae", "deep"))
            cases.append((f"the extra {extra}", here, f'{first}{pip} "{wheel}[{extra}]"', use))
        extras = " ".join(f"--extra {extra}" for extra in EXTRAS)
        install = f'{TORCH}{pip} {oldest} {extras} && {pip} --no-deps "{wheel}"'
        cases.append(("the oldest of every extra but torch", here, install, "\n".join(EXTRAS.values())))
        return all([works(*case, cache=folder) for case in cases])  # noqa: C419  Every case is tried.


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:] or [sys.executable]))

PYTHON ?= python3
BIN = .venv/bin

.PHONY: run test bench installs docs reproductions

run: .venv/.core
	$(BIN)/woulda run mabuc-2015 --out results/mabuc-2015

# A fresh kernel cache, so that every kernel is compiled from the source as it stands. The workers take the cores, so
# libraries get one thread each. Modules are compiled to bytecode as they are imported, and not all at the install.
# mypy would leave a core idle, so it runs beside pytest, and reports after it.
test: export OMP_NUM_THREADS = 1
test: export PYTHONDONTWRITEBYTECODE =
test: .venv/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/lint-imports
	scratch=$$(mktemp -d) || exit; trap 'rm -rf "$$scratch"' EXIT; \
	$(BIN)/mypy > "$$scratch/mypy.log" 2>&1 & \
	NUMBA_CACHE_DIR=$$scratch/kernels $(BIN)/pytest -q -n 2 --dist worksteal; tests=$$?; \
	wait $$!; types=$$?; echo mypy:; cat "$$scratch/mypy.log"; \
	exit $$((tests | types))

bench: .venv-bench/.peers
	.venv-bench/bin/python benchmarks/run.py --seed $(or $(SEED),0) $(if $(PAGE),--page $(PAGE)) $(TOPICS)

installs: .venv/.dev
	PATH="$(CURDIR)/$(BIN):$$PATH" $(BIN)/python tests/installs.py $(PYTHONS)

docs: .venv/.dev
	$(BIN)/mkdocs build --strict

reproductions: .venv/.dev run
	$(BIN)/python -c "import woulda; woulda.load('results/mabuc-2015').plot(problem='greedy-casino').savefig('docs/greedy-casino.png', dpi=130)"
	$(BIN)/python docs/tools/reproduce.py $(STUDIES)

.venv/.core: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q -e .
	touch $@

# torch comes first, at a release that has a CPU build, or pip would fetch several GB of CUDA. uv installs the
# rest several times as fast, but it reads none of pip's settings, so pip takes over if it fails.
.venv/.dev: pyproject.toml
	$(PYTHON) -m venv .venv
	$(BIN)/pip install -q --no-compile --no-deps torch==2.13.0 uv
	$(BIN)/uv pip install -q --python $(BIN)/python -e ".[dev]" || $(BIN)/pip install -q --no-compile -e ".[dev]"
	touch $@

.venv-bench/.peers: pyproject.toml benchmarks/requirements.txt
	$(PYTHON) -m venv .venv-bench
	.venv-bench/bin/pip install -q torch==2.13.0
	.venv-bench/bin/pip install -q -e ".[deep,bounds,cevae]" -r benchmarks/requirements.txt
	.venv-bench/bin/pip install -q --no-deps causallib d3rlpy dowhy obp  # Their own pins are years old.
	touch $@

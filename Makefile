PYTHON ?= python3

.PHONY: run demo test lint compat benchmark soak journal-kill journal-log lock

run: .venv/ready
	@.venv/bin/unbroken serve $(ARGS)

demo: .venv/ready
	@.venv/bin/unbroken demo

test: .venv-dev/ready
	.venv-dev/bin/pytest -n 2 $(ARGS)

lint: .venv-dev/ready
	.venv-dev/bin/ruff check .
	.venv-dev/bin/ruff format --check .
	.venv-dev/bin/mypy

compat: .venv-dev/ready
	.ci/install-agents
	.venv-dev/bin/python -m compat $(ARGS)

benchmark: .venv/ready .venv-dev/ready .cache/peers/ready
	.ci/install-agents
	.venv-dev/bin/python -m benchmarks.compare $(ARGS)

soak: .venv/ready .venv-dev/ready
	.venv-dev/bin/python -m benchmarks.soak $(ARGS)

journal-kill journal-log: .venv-dev/ready
	.venv-dev/bin/python -m benchmarks.$(subst -,_,$@) $(ARGS)

# Needs uv.
COMPILE = uv pip compile --quiet --universal --python-version 3.11 --no-header --no-annotate pyproject.toml
lock:
	$(COMPILE) --generate-hashes -o locks/runtime.txt
	$(COMPILE) --generate-hashes --all-extras -c locks/runtime.txt -o locks/extras.txt
	$(COMPILE) --all-extras --group dev -c locks/extras.txt -o locks/dev.txt

.venv/ready: locks/runtime.txt
.venv-dev/ready: locks/dev.txt
.venv/ready .venv-dev/ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet -r $(filter locks/%,$^)
	$(@D)/bin/pip install --quiet --no-deps -e .
	@touch $@

.cache/peers/ready: benchmarks/peers.txt
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet -r $<
	@touch $@

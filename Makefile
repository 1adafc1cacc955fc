PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Further settings for `make train`, or arguments for pytest: make train ARGS="easgd.tau=32"
ARGS ?=
DATA ?= data

.PHONY: install train test test-gpu test-docker lint bench paper bench-faults bench-overhead

install: $(VENV)/.installed

$(VENV)/.installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --requirement requirements.txt
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

train: install
	$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m easgd.train +experiment=lstm $(ARGS)

test: install
	$(BIN)/pytest --numprocesses 3 --dist worksteal $(ARGS)

# With no .venv it uses the Python at hand and installs nothing, so it runs in a GPU image with no network.
test-gpu:
	PYTHONPATH=$(CURDIR)/src $(if $(wildcard $(VENV)/.installed),$(BIN)/python,$(PYTHON)) -m pytest tests/gpu $(ARGS)

# On the engine that DOCKER_HOST names.
test-docker: install docker/secrets/token
	$(BIN)/pytest tests/docker/test_stacks.py $(ARGS)

# The folder keeps other users out. The file itself must be readable by the containers' own user.
docker/secrets/token:
	mkdir -p -m 700 $(@D)
	$(PYTHON) -c "import secrets; print(secrets.token_urlsafe())" > $@
	chmod 644 $@

# With wheels there, the image builds with no network.
docker/wheels: install
	$(BIN)/pip wheel --quiet --constraint requirements.txt --wheel-dir $@ hatchling ".[tables]"
	rm $@/easgd-*.whl

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(VENV)/peers: benchmarks/peers.txt | install
	rm -rf $@
	$(BIN)/pip install --quiet --no-deps --target $@ --requirement $<

# DATA holds the public data sets; docs/experiments.md says where they come from.
bench: install $(VENV)/peers
	PYTHONPATH=$(VENV)/peers $(BIN)/python -m benchmarks.quality --data $(DATA) $(ARGS)

paper: install
	$(BIN)/python -m benchmarks.paper --data $(DATA) $(ARGS)

bench-faults: install $(VENV)/peers
	$(BIN)/python -m benchmarks.faults $(ARGS)

bench-overhead: install
	$(BIN)/python -m benchmarks.overhead $(ARGS)

PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# Further settings for `make train`, or arguments for pytest: make train ARGS="easgd.tau=32"
ARGS ?=
DATA ?= data

.PHONY: install train test test-gpu test-docker test-launch bench-launch lint bench paper bench-faults bench-finetune bench-islands bench-overhead bench-gpu

install: $(VENV)/.installed

$(VENV)/.installed: requirements.txt pyproject.toml
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --requirement requirements.txt
	$(BIN)/pip install --quiet --no-deps --no-build-isolation --editable .
	touch $@

train: install
	$(BIN)/torchrun --standalone --local-addr 127.0.0.1 --nproc-per-node 2 -m easgd.train +experiment=lstm $(ARGS)

test: install
	$(BIN)/pytest --numprocesses 6 --maxschedchunk 1 $(ARGS)

# With no .venv these two use the Python at hand and the kit, and install nothing. So they run with no network.
GPU_PYTHON = PYTHONPATH=$(CURDIR)/src$(if $(wildcard $(VENV)/.installed), $(BIN)/python,:$(CURDIR)/gpu-kit $(PYTHON))

test-gpu:
	$(GPU_PYTHON) -m pytest tests/gpu $(ARGS)

# ARGS=--rehearse tries it on the CPU. Judge offload by the transformer's rate: in the other parts it only times the bus.
bench-gpu:
	$(GPU_PYTHON) -m benchmarks.overhead --cuda $(ARGS)

# What a CUDA image with Python 3.12 and torch lacks, unpacked and ready to import. Copy it there with the checkout.
gpu-kit: benchmarks/gpu-kit.txt requirements.txt | install
	rm -rf $@
	$(BIN)/pip wheel --quiet --no-deps --wheel-dir $@.wheels --constraint requirements.txt antlr4-python3-runtime
	$(BIN)/pip install --quiet --no-deps --no-compile --target $@ --find-links $@.wheels --only-binary :all: \
		--python-version 3.12 --platform manylinux2014_x86_64 --platform manylinux_2_28_x86_64 \
		--constraint requirements.txt --requirement $<
	rm -rf $@.wheels
	test $$(du -sm $@ | cut -f1) -lt 50

# The part of `make test` that takes `easgd launch` through faults.
test-launch: install
	$(BIN)/pytest --numprocesses 4 --dist worksteal tests/launch $(ARGS)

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

# DATA holds the public data sets; docs/evidence.md says where they come from.
bench: install $(VENV)/peers
	PYTHONPATH=$(VENV)/peers $(BIN)/python -m benchmarks.quality --data $(DATA) $(ARGS)

paper: install
	$(BIN)/python -m benchmarks.paper --data $(DATA) $(ARGS)

bench-faults: install $(VENV)/peers
	$(BIN)/python -m benchmarks.faults $(ARGS)

bench-finetune: install
	$(BIN)/python -m benchmarks.finetune --data $(DATA) $(ARGS)

bench-islands: install
	$(BIN)/python -m benchmarks.islands --data $(DATA) $(ARGS)

bench-launch: install
	$(BIN)/python -m benchmarks.launch $(ARGS)

bench-overhead: install
	$(BIN)/python -m benchmarks.overhead $(ARGS)

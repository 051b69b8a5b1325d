PYTHON ?= python3
BIN := .venv/bin
PYTEST := $(BIN)/pytest -q -n 4 --dist worksteal

# With it, every worker of every run would compile the tests again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo docs site test test-slow test-py36 test-clusters test-frameworks lint acceptance bench bench-clusters

$(BIN)/gpuhop: pyproject.toml constraints.txt
	test -x $(BIN)/pip || $(PYTHON) -m venv .venv
	$(BIN)/pip install -q -c constraints.txt -e '.[dev]'
	touch $@

.tools/py36/bin/python:
	micromamba create -q -y -p $(CURDIR)/.tools/py36 -c conda-forge python=3.6

# gpuhop alone, without what developers need.
.tools/demo/bin/gpuhop: pyproject.toml constraints.txt
	$(PYTHON) -m venv .tools/demo
	.tools/demo/bin/pip install -q -c constraints.txt -e .
	touch $@

demo: .tools/demo/bin/gpuhop
	PATH="$(CURDIR)/.tools/demo/bin:$$PATH" bash examples/demo.sh

docs: $(BIN)/gpuhop
	$(BIN)/python docs/generate.py

site: $(BIN)/gpuhop
	$(BIN)/sphinx-build -q --fail-on-warning docs site

test: $(BIN)/gpuhop
	$(PYTEST)

test-slow: $(BIN)/gpuhop
	$(PYTEST) -m 'slow and not cluster and not frameworks and not acceptance'

test-py36: $(BIN)/gpuhop .tools/py36/bin/python
	RUNNER_PYTHON=$(CURDIR)/.tools/py36/bin/python $(PYTEST) -m 'runner and not cluster and not frameworks and not acceptance'

# In a network namespace of their own, since torchrun listens on every interface.
ISOLATED := unshare --net sh -c 'ip link set lo up && ip addr add 127.0.0.2/8 dev lo && exec "$$@"' isolated

# What a test's requirements.txt is installed from.
.tools/wheels: $(BIN)/torchrun
	$(BIN)/pip download -q -c constraints.txt -d $@ torch==2.13.0 lightning
	touch $@

test-clusters: $(BIN)/gpuhop $(BIN)/torchrun .tools/wheels
	bash tests/support/clusters/install.sh
	$(ISOLATED) $(PYTEST) -m cluster $(ARGS)

# It needs an older Optuna than the other tests do. The packages that both use come from the environment.
.tools/hydra-optuna: $(BIN)/torchrun
	$(BIN)/pip install -q --upgrade --no-deps --target $@ hydra-optuna-sweeper==1.3.0 optuna==2.10.1 cmaes==0.12.0
	touch $@

test-frameworks: $(BIN)/gpuhop $(BIN)/torchrun .tools/hydra-optuna
	$(ISOLATED) $(PYTEST) -n 2 -m 'frameworks and not cluster' $(ARGS)

lint: $(BIN)/gpuhop
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# pip would compile on one core. A few of these packages' files are for other Pythons, and do not compile.
# Their own tests, and Transformers' models, are a third of it all and are not imported.
$(BIN)/torchrun: $(BIN)/gpuhop
	$(BIN)/pip install -q --no-compile torch==2.13.0
	$(BIN)/pip install -q --no-compile -c constraints.txt -e '.[frameworks]'
	-$(BIN)/python -m compileall -qq -j 0 -x '/tests/|/transformers/models/' .venv/lib
	touch $@

acceptance: $(BIN)/gpuhop $(BIN)/torchrun
	$(PYTEST) -n 2 -m acceptance

bench: $(BIN)/gpuhop $(BIN)/torchrun
	$(BIN)/pip install -q hyperqueue || echo "HyperQueue is left out"
	$(BIN)/pip install -q 'ray[tune]' || echo "Ray is left out"
	$(BIN)/pip install -q distributed parsl || echo "Dask and Parsl are left out"
	$(BIN)/python benchmarks/local.py
	$(BIN)/python benchmarks/release.py
	$(BIN)/python benchmarks/checks.py
	$(BIN)/python benchmarks/warm.py
	$(BIN)/python benchmarks/executor.py
	$(BIN)/python benchmarks/search.py
	$(BIN)/python benchmarks/packing.py
	$(BIN)/python benchmarks/traces.py $(if $(TRACE),--trace $(TRACE))

bench-clusters: $(BIN)/gpuhop $(BIN)/torchrun
	bash tests/support/clusters/install.sh
	$(BIN)/pip install -q --upgrade --target .tools/submitit -c constraints.txt submitit hydra-submitit-launcher
	$(ISOLATED) $(BIN)/python benchmarks/cluster.py $(ARGS)
	$(ISOLATED) $(BIN)/python benchmarks/copying.py
	$(ISOLATED) $(BIN)/python benchmarks/latency.py

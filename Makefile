# Each target installs what it needs. Only python3 (3.11 or later) has to be there.
PYTHON ?= python3
VENV ?= .venv
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
BIN = $(VENV)/bin
CHECK_VENV = $(VENV)-check
INSTALL = $(BIN)/uv pip install --quiet --constraints constraints.txt
# The tests start hundreds of processes, and each would compile its imports again.
unexport PYTHONDONTWRITEBYTECODE

# Oldest first. The newest is installed in $(VENV), and each other one in $(VENV)-RELEASE.
RELEASES := $(shell grep '^TESTED' vllm_kvevents/_engine/releases.py | grep -o '[0-9]*\.[0-9]*')
OLDEST = $(firstword $(RELEASES))
NEWEST = $(lastword $(RELEASES))
venv_of = $(if $(filter $(NEWEST),$1),$(VENV),$(VENV)-$1)

.PHONY: demo check test test-model test-prometheus test-releases test-upstream series series-edit lint benchmark
.PHONY: test-with-servers test-with-schedulers
.PRECIOUS: $(VENV)-%/.dev
.SECONDEXPANSION:

demo: $(VENV)/.engine
	$(BIN)/vllm-kvevents demo

# Everything that needs no vLLM, in a small environment of its own.
check: lint
	$(CHECK_VENV)/bin/pytest --numprocesses 2 tests/plain

# The two halves take about as long as each other, and each keeps one core busy.
WITH_SCHEDULERS = tests/scheduler tests/accounting tests/patch
test: check $(VENV)/.dev $(call venv_of,$(OLDEST))/.dev
	$(MAKE) --jobs 2 test-with-servers test-with-schedulers

test-with-servers: $(VENV)/.dev
	$(BIN)/pytest --ignore tests/plain $(addprefix --ignore ,$(WITH_SCHEDULERS))
	$(MAKE) --jobs 1 test-tokenizer-$(OLDEST) test-patch-$(OLDEST)

test-with-schedulers: $(VENV)/.dev
	$(BIN)/pytest $(WITH_SCHEDULERS)
	$(MAKE) --jobs 1 test-patch-$(NEWEST) test-plugin-$(OLDEST) test-install

test-releases: $(foreach kind,plugin patch tokenizer,$(addprefix test-$(kind)-,$(RELEASES)))

test-plugin-%: $$(call venv_of,$$*)/.dev
	$(<D)/bin/pytest tests/scheduler tests/patch --ignore tests/patch/test_a_newer_vllm.py

# Older releases' /tokenize ignores more of a request. This test runs on every release.
test-tokenizer-%: $$(call venv_of,$$*)/.dev
	$(<D)/bin/pytest tests/server/test_server_tokenizer.py

# Patches a hard-linked copy, so that the environment's own vLLM stays stock.
test-patch-%: $$(call venv_of,$$*)/.dev
	rm -rf $(<D)/patched && mkdir $(<D)/patched
	cp -al $(<D)/lib/python*/site-packages/vllm $(<D)/patched/
	$(<D)/bin/vllm-kvevents patch apply --vllm-root $(<D)/patched
	VLLM_PLUGINS= PYTHONPATH="$(abspath $(<D))/patched" $(<D)/bin/pytest tests/scheduler

# Real weights, with the vLLM of the interpreter that you name. That environment needs this
# package and pytest.
test-model:
	$(if $(VLLM_PYTHON),,$(error Name an interpreter that has vLLM: make test-model VLLM_PYTHON=/path/to/python))
	KVEVENTS_MODEL="$(MODEL)" KVEVENTS_SERVE_FLAGS="$(SERVE_FLAGS)" \
		"$(VLLM_PYTHON)" -m pytest -rP -o addopts= tests/model/with_real_weights.py

# Downloads vLLM's source package, and runs vLLM's own tests and ruff after each patch.
test-upstream: $(VENV)/.dev
	$(BIN)/pytest -rP tests/upstream/in_source_package.py

# Checks the series out as commits in .upstream/vllm.
series-edit: | $(BIN)/uv
	$(BIN)/python -m upstream.series edit

# Writes those commits back to upstream/*.patch.
series: | $(BIN)/uv
	$(BIN)/python -m upstream.series export

# Installs the built wheel with its extras and no constraints, as a user would.
.PHONY: test-install
test-install: $(CHECK_VENV)/.dev
	PATH="$(abspath $(BIN)):$$PATH" $(CHECK_VENV)/bin/pytest -m installs tests/plain/test_install.py

# The exception: this one needs prometheus and promtool on PATH.
test-prometheus: $(CHECK_VENV)/.dev
	$(CHECK_VENV)/bin/pytest -m prometheus tests/plain

# These three stay out of CI. The first needs unshare, ip and dnsmasq on PATH. The second needs
# kustomize, etcd, kube-apiserver, kubectl and openssl.
.PHONY: test-hosts test-manifests soak
test-hosts: $(VENV)/.dev
	$(BIN)/pytest -s -m by_hand tests/hosts/test_partitions.py

test-manifests: $(CHECK_VENV)/.dev
	$(CHECK_VENV)/bin/pytest -m by_hand tests/hosts/test_manifests.py

soak: $(CHECK_VENV)/.dev
	$(CHECK_VENV)/bin/python -m benchmarks.fleet_soak

lint: $(CHECK_VENV)/.dev
	$(CHECK_VENV)/bin/ruff check
	$(CHECK_VENV)/bin/ruff format --check
	$(CHECK_VENV)/bin/mypy
	$(CHECK_VENV)/bin/lint-imports --no-cache

# Needs valgrind on PATH.
benchmark: $(VENV)/.dev
	$(if $(TRACE),,$(error Name a trace in Mooncake's format: make benchmark TRACE=trace.jsonl))
	$(BIN)/python -m benchmarks.scheduler "$(TRACE)" $(if $(AGENT_TRACE),--agent "$(AGENT_TRACE)")
	$(BIN)/python -m benchmarks.instructions "$(TRACE)" $(if $(AGENT_TRACE),--agent "$(AGENT_TRACE)")
	$(BIN)/python -m benchmarks.diagnosis
	$(BIN)/python -m benchmarks.diagnosis_corpus
	$(BIN)/python -m benchmarks.plan_on_models
	$(BIN)/python -m benchmarks.check_accuracy
	$(BIN)/python -m benchmarks.check_warm "$(TRACE)" --busy
	$(BIN)/python -m benchmarks.check_fleet
	$(BIN)/python -m benchmarks.check_trial
	$(BIN)/python -m benchmarks.check_models
	$(BIN)/python -m benchmarks.generated_apps
	$(BIN)/python -m benchmarks.fleet
	$(BIN)/python -m benchmarks.fleet_folder

$(BIN)/uv:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/python -m pip install --quiet --constraint constraints.txt uv

$(VENV)/.engine: pyproject.toml constraints.txt | $(BIN)/uv
	@echo "Installing vLLM and torch into $(VENV): about 9 GB and a few minutes."
	$(INSTALL) --compile-bytecode --python $(VENV) --editable '.[engine]' vllm==$(NEWEST).0
	@touch $@

$(VENV)/.dev: $(VENV)/.engine
	$(INSTALL) --python $(VENV) --editable '.[export,parquet,top]' \
		--group lint --group test --group report-test --group server-test --group peers
	@touch $@

$(CHECK_VENV)/.dev: pyproject.toml constraints.txt | $(BIN)/uv
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(@D)
	$(BIN)/uv pip install --quiet --constraints constraints.txt --python $(@D) \
		--editable '.[export,parquet,top]' --group lint --group test --group report-test
	@touch $@

$(VENV)-%/.dev: pyproject.toml constraints.txt | $(BIN)/uv
	@echo "Installing vLLM $* and torch into $(@D): up to 9 GB."
	$(BIN)/uv venv --quiet --allow-existing --python $(BIN)/python $(@D)
	$(INSTALL) --python $(@D) --editable '.[engine]' --group test vllm==$*.0
	@touch $@

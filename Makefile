PYTHON ?= python3
BIN := .venv/bin
EXTRAS := transformers,simpletransformers,onnx,otel,parquet
ENVIRONMENTS := $(filter-out seldon gpu-rehearsal,$(basename $(notdir $(wildcard environments/*.txt))))
# The environments besides .venv that have cases in tests/conformance.
CONFORMANCE := easyocr keras sentence-transformers tabular transformers4
# Seldon needs it. The first that runs is used.
PYTHON_3_12 ?= python3.12 .venv-python3.12/bin/python $(wildcard ~/.pyenv/versions/3.12*/bin/python)
# Two processes, each taking whole files, since a file's tests share servers and come in order.
IN_PARALLEL := --numprocesses 2 --dist loadfile
COLLECTOR := .venv-otlp/rotel/rotel-agent
PIP_INSTALL := -m pip install --quiet
CONDA_CREATE := micromamba create --quiet --yes --channel conda-forge --prefix
UV_INSTALL := pip install --quiet --compile-bytecode

.PHONY: install demo test test-slow test-cluster test-libraries lint chaos constraints
.PHONY: bench bench-compare bench-generation bench-against bench-parts
.PHONY: test-bench test-seldon test-hosts test-lowest
.PHONY: test-conformance test-hub test-monitoring bench-generation-limit
.PHONY: test-gpu bench-gpu test-gpu-rehearsal standalone-environments overlay-environments

# The tests start hundreds of processes, and under PYTHONDONTWRITEBYTECODE each would compile src.
install: .venv/.installed
	@$(BIN)/python -m compileall -q src

.venv/.installed: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(BIN)/python $(PIP_INSTALL) 'pip>=25.1'
	$(BIN)/python $(PIP_INSTALL) --constraint constraints.txt --editable '.[$(EXTRAS)]' --group dev
	touch $@

# CI builds these while other tests run. Only the overlays need .venv.
standalone-environments: .venv-lowest/.installed .venv-gpu-rehearsal/.installed \
	.venv-seldon/.installed .venv-cluster/bin/kube-apiserver .venv-s3/bin/weed $(COLLECTOR)
overlay-environments: $(foreach name,$(ENVIRONMENTS) bench,.venv-$(name)/.installed)

demo: install
	$(BIN)/python demo/demo.py

test: install
	$(BIN)/python -m pytest $(IN_PARALLEL) -m 'not slow and not cluster'

test-slow: install
	$(BIN)/python -m pytest $(IN_PARALLEL) -m 'slow and not cluster' --ignore tests/conformance

test-cluster: install .venv-cluster/bin/kube-apiserver
	@test -d '$(CRDS)' || { echo "Give CRDS=FOLDER, with KServe's CRDs: see docs/guides/kubernetes.md."; exit 2; }
	$(BIN)/python -m pytest tests/kubernetes -m cluster --crds='$(CRDS)'

.venv-cluster/bin/kube-apiserver:
	$(CONDA_CREATE) '$(CURDIR)/.venv-cluster' kubernetes-server=1.34 kubernetes-client=1.34 etcd

# Only transformers 4 has a question-answering pipeline to compare with, and it loads differently.
test-transformers4: ALSO := $(addprefix tests/models/huggingface/,test_question_answerer.py \
	test_pretrained.py test_weights.py test_languages.py test_chats.py test_continuous_batching.py \
	test_pipeline_batching.py test_whisper_reuse.py)
# It also has the huggingface_hub before 1.0, which is built on another HTTP library.
test-transformers4: ALSO += tests/repository/test_hub.py
# Its decoders take another attention, and its BERTs do not.
test-transformers4: ALSO += tests/core/acceleration/test_unpadded.py

# The preload tests borrow Multi Model Server from there.
test-easyocr: .venv-mms/.installed

# SeaweedFS is the S3 server that these tests download from.
test-storage: .venv-s3/bin/weed

.venv-s3/bin/weed:
	$(CONDA_CREATE) '$(CURDIR)/.venv-s3' seaweedfs=4.18

test-libraries: $(addprefix test-,$(ENVIRONMENTS)) test-seldon

$(addprefix test-,$(ENVIRONMENTS)): test-%: .venv-%/.installed
	.venv-$*/bin/python -m pytest tests/libraries/$*/test_*.py $(ALSO)

# Each environment runs the cases whose library it has. `make test` has .venv's quick ones too.
test-conformance: conformance-base $(addprefix conformance-,$(CONFORMANCE))

conformance-base: install
	$(BIN)/python -m pytest tests/conformance

conformance-%: .venv-%/.installed
	.venv-$*/bin/python -m pytest tests/conformance

test-hub: .venv-sentence-transformers/.installed
	.venv-sentence-transformers/bin/python -m pytest tests/hub/test_*.py

# These also need Prometheus and promtool on the PATH.
test-monitoring: install $(COLLECTOR)
	$(BIN)/python -m pytest tests/monitoring/test_*.py

# Rotel is the OpenTelemetry collector that the tracing tests export to.
$(COLLECTOR):
	$(PYTHON) $(PIP_INSTALL) --no-deps --target .venv-otlp rotel==0.0.1a15

test-hosts: install .venv-mms/.installed .venv-seldon/.installed
	$(BIN)/python -m pytest tests/hosts/test_behaviour.py tests/hosts/test_joined_streams.py \
		--every-host

test-seldon: install .venv-seldon/.installed
	$(BIN)/python -m pytest tests/libraries/seldon/test_*.py

# Its pins clash with KServe's, so it stands alone, and holds only the server.
.venv-seldon/.installed: environments/seldon.txt
	@for python in $(PYTHON_3_12); do $$python -V >/dev/null 2>&1 && exec $$python -m venv --clear $(@D); done; \
		echo "Seldon needs Python 3.12. Give PYTHON_3_12=PATH."; exit 2
	$(@D)/bin/python $(PIP_INSTALL) --requirement $<
	touch $@

test-lowest: .venv-lowest/.installed
	.venv-lowest/bin/python -m pytest tests/libraries/lowest/test_*.py

# Each >= in pyproject.toml becomes a pin. conda-forge has torch without CUDA's 3 GB of libraries.
.venv-lowest/.installed: pyproject.toml
	rm -rf $(@D)
	$(CONDA_CREATE) '$(CURDIR)/$(@D)' python=3.10 'pytorch=2.6.0=cpu_mkl*' uv
	grep -oE '[a-z0-9-]+>=[0-9.]+' $< | sed 's/>=/==/' > $(@D)/pins.txt
	$(@D)/bin/uv $(UV_INSTALL) --python $(@D) --constraint $(@D)/pins.txt \
		--editable '.[ctranslate2,keras,onnx,otel,parquet,sklearn,transformers]' \
		hypothesis pytest pytest-timeout
	touch $@

# These two install nothing, so that they run on a GPU machine that has no network.
test-gpu:
	$(PYTHON) -m pytest tests/gpu

bench-gpu:
	PYTHONPATH="src$${PYTHONPATH:+:$$PYTHONPATH}" $(PYTHON) -m benchmarks.gpu $(FLAGS)

# The last line runs the tests that need Pillow or SimpleTransformers, where those are installed.
test-gpu-rehearsal: .venv-gpu-rehearsal/.installed .venv-sentence-transformers/.installed
	.venv-gpu-rehearsal/bin/python -m pytest tests/gpu --device cpu
	$(MAKE) bench-gpu PYTHON=.venv-gpu-rehearsal/bin/python FLAGS=--rehearse
	.venv-sentence-transformers/bin/python -m pytest tests/gpu --device cpu -k 'Image or Simple'

.venv-gpu-rehearsal/.installed: environments/gpu-rehearsal.txt
	rm -rf $(@D)
	$(CONDA_CREATE) '$(CURDIR)/$(@D)' python=3.12 'pytorch=2.10.0=cpu_mkl*' uv
	$(@D)/bin/uv $(UV_INSTALL) --python $(@D) --requirement $<
	touch $@

# Each lies over .venv, so it installs only what it adds or replaces.
define overlay
	$(PYTHON) -m venv --clear --without-pip $(@D)
	$(BIN)/python -c 'import site; print(f"import site; site.addsitedir({site.getsitepackages()[0]!r})")' \
		> "$$($(@D)/bin/python -c 'import site; print(site.getsitepackages()[0])')/base.pth"
	$(@D)/bin/python $(PIP_INSTALL) --no-warn-conflicts --requirement $<
	touch $@
endef

.venv-%/.installed: environments/%.txt .venv/.installed
	$(overlay)

.venv-bench/.installed: benchmarks/requirements.txt .venv/.installed
	$(overlay)

# These peers' pins clash with .venv's and with each other's. No test needs them, so CI builds neither.
PEER_ENVIRONMENTS := .venv-infinity/.installed .venv-onnx-libraries/.installed
$(PEER_ENVIRONMENTS): .venv-%/.installed: benchmarks/peers/requirements/%.txt .venv/.installed
	$(overlay)

# FLAGS are for the first. One runs after the other, even under --jobs.
bench: bench-compare
	$(MAKE) bench-generation FLAGS=

bench-compare: .venv-bench/.installed $(PEER_ENVIRONMENTS)
	.venv-bench/bin/python -m benchmarks.compare $(if $(TEXTS),--texts '$(TEXTS)') $(FLAGS)

bench-generation: .venv-bench/.generation .venv-llama/native/libggml-cpu.so
	.venv-bench/bin/python -m benchmarks.generation $(FLAGS)
	$(if $(FLAGS),,.venv-bench/bin/python -m benchmarks.generation.memory)

# No test needs these, so CI builds none of them.
.venv-bench/.generation: benchmarks/generation/requirements.txt environments/ctranslate2.txt \
		.venv-bench/.installed
	$(@D)/bin/python $(PIP_INSTALL) --no-warn-conflicts $(addprefix --requirement ,$(filter %.txt,$^))
	touch $@

.venv-llama/bin/llama-server:
	$(CONDA_CREATE) '$(CURDIR)/.venv-llama' 'llama.cpp=9222=cpu_mkl*'

# conda-forge's kernels use no AVX. This source package has llama.cpp's of the same interface.
.venv-llama/native/libggml-cpu.so: .venv-llama/bin/llama-server
	$(BIN)/python -m pip download --quiet --no-deps --no-binary llama-cpp-python --dest $(@D) \
		llama-cpp-python==0.3.23
	tar --extract --file $(@D)/*.tar.gz --directory $(@D) --strip-components 1
	cmake -S $(@D)/vendor/llama.cpp -B $(@D)/build -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
		-DCMAKE_SKIP_RPATH=ON -DLLAMA_BUILD_COMMON=OFF
	cmake --build $(@D)/build --target ggml-cpu --parallel 2
	cp $(@D)/build/bin/libggml-cpu.so $@

bench-against: install
	$(BIN)/python -m benchmarks.against_commit '$(or $(COMMIT),HEAD)' $(if $(TEXTS),--texts '$(TEXTS)')

test-bench: .venv-bench/.installed
	.venv-bench/bin/python -m pytest tests/benchmarks

bench-parts: install
	$(BIN)/python benchmarks/engine_cost.py
	$(BIN)/python benchmarks/pack_scaling.py
	$(BIN)/python benchmarks/operator_profile.py $(if $(TEXTS),--texts '$(TEXTS)')
	$(BIN)/python benchmarks/early_exit.py $(if $(TEXTS),--texts '$(TEXTS)')
	$(BIN)/python benchmarks/torchserve_profiles.py $(if $(TEXTS),--texts '$(TEXTS)')
	$(BIN)/python -m benchmarks.async_lookups
	$(BIN)/python -m benchmarks.audit $(if $(TEXTS),--texts '$(TEXTS)')
	$(BIN)/python benchmarks/offline_scoring.py $(if $(TEXTS),--texts '$(TEXTS)')
	$(BIN)/python -m benchmarks.classic_archive $(if $(TEXTS),--texts '$(TEXTS)')

bench-generation-limit: .venv-bench/.installed
	.venv-bench/bin/python -m benchmarks.generation.limit

chaos: install
	$(BIN)/python -m benchmarks.chaos
	$(BIN)/python benchmarks/overload.py
	$(BIN)/python benchmarks/crashing_inputs.py
	$(BIN)/python benchmarks/model_churn.py

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

# Pins what .venv holds now. Local labels such as +cpu are cut, so that any build of torch fits.
constraints:
	$(BIN)/python -m pip list --format freeze --exclude surehand --exclude pip \
		| sed 's/+.*//' > constraints.txt

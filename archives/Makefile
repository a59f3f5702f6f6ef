# An archive of any file in ../handlers, with torch-model-archiver alone:
#
#     make -C archives sentiment.mar MODEL_DIR=/path/to/model
#
# The model's files land at the archive's root, which is the folder that `load` gets.
ARCHIVER ?= torch-model-archiver
VERSION ?= 1.0
CONFIG ?= ../config/cpu/model-config.yaml
OUT ?= .

# The archiver deletes $TMPDIR/NAME to stage there, so it gets a folder of its own.
%.mar: ../handlers/%.py
	@test -d "$$MODEL_DIR" || { echo "Set MODEL_DIR to the model's folder." >&2; exit 1; }
	stage=$$(mktemp -d) && trap 'rm -rf "$$stage"' EXIT && TMPDIR=$$stage $(ARCHIVER) \
		--model-name $* \
		--version $(VERSION) \
		--handler $< \
		--extra-files "$$MODEL_DIR" \
		--config-file "$(CONFIG)" \
		--archive-format zip-store \
		--export-path "$(OUT)"

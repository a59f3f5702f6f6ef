"""Private. Handlers for folders that SimpleTransformers saved."""

from __future__ import annotations

from pathlib import Path

from surehand.models.base import CatalogEntry, read_json

ARGS_FILE = "model_args.json"
EXTRA = "simpletransformers"

_BY_WRAPPER = {
    wrapper: CatalogEntry(handler, ("simpletransformers", "transformers"), EXTRA)
    for wrapper, handler in {
        "ClassificationModel": "SimpleClassifier",
        "MultiLabelClassificationModel": "SimpleMultiLabel",
        "NERModel": "SimpleNER",
        "QuestionAnsweringModel": "SimpleQuestionAnswerer",
        "T5Model": "SimpleT5",
        "Seq2SeqModel": "SimpleSeq2Seq",
        "LanguageGenerationModel": "SimpleGenerator",
        "RepresentationModel": "SimpleRepresentation",
    }.items()
}
ENTRIES = tuple(_BY_WRAPPER.values())


def recognise(folder: Path) -> CatalogEntry | None:
    architecture = architecture_of(folder)
    # These two are the library's own networks, so they need no other sign.
    if architecture.endswith("ForMultiLabelSequenceClassification"):
        return _BY_WRAPPER["MultiLabelClassificationModel"]
    if architecture.endswith("ForTextRepresentation"):
        return _BY_WRAPPER["RepresentationModel"]
    saved = read_json(folder / ARGS_FILE)
    wrapper = str(saved.get("model_class"))
    if wrapper == "QuestionAnsweringModel" and saved.get("model_type") != "auto":
        return None  # The library can no longer run these, and transformers' own handler can.
    return _BY_WRAPPER.get(wrapper)


def architecture_of(folder: Path) -> str:
    return str((read_json(folder / "config.json").get("architectures") or [""])[0])

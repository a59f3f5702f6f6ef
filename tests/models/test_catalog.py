import json

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

import surehand
from support.strategies import json_values
from surehand.core.errors import SetupError
from surehand.models.catalog import CATALOG, choose

KEYS = ["architectures", "model_class", "model_type", "sentence_transformers", "sampling_rate"]
FILES = ["config.json", "model_args.json", "modules.json", "config_sentence_transformers.json"]
documents = json_values | st.dictionaries(st.sampled_from(KEYS), json_values)


def test_the_catalog_lists_every_public_ready_made_handler():
    classes = [name for name in surehand.__all__ if name[0].isupper()]
    ready_made = set(classes) - {"Handler", "InvalidInput", "KServeModel", "SeldonModel"}
    assert sorted(entry.class_name for entry in CATALOG) == sorted(ready_made)
    assert all(issubclass(getattr(surehand, name), surehand.Handler) for name in ready_made)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_config_is_read_in_any_of_jsons_encodings(tmp_path, encoding):
    config = '{"architectures": ["BertForSequenceClassification"], "cut": NaN}'
    (tmp_path / "config.json").write_text(config, encoding)
    assert choose(tmp_path, "it").class_name == "TextClassifier"


@pytest.mark.parametrize("content", [b"{", b'"\xff"', b"[" * 100_000], ids=["cut", "bytes", "deep"])
def test_a_broken_config_is_named(tmp_path, content):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(SetupError, match=r"config\.json: not valid JSON"):
        choose(tmp_path, "it")


@example({})
@example({"modules.json": []})
@given(st.dictionaries(st.sampled_from(FILES), documents))
def test_any_folder_gets_a_handler_or_a_plain_error(tmp_path_factory, files):
    folder = tmp_path_factory.mktemp("any")
    for name, document in files.items():
        (folder / name).write_text(json.dumps(document))
    try:
        outcome = choose(folder, "any").class_name
    except SetupError as error:
        outcome = str(error).partition(".")[0]
    assert outcome in ["No ready-made handler fits any", *(entry.class_name for entry in CATALOG)]

import json
from contextlib import suppress

from hypothesis import given
from hypothesis import strategies as st

import surehand
from support.strategies import json_values
from surehand.core.errors import SetupError
from surehand.models.catalog import CATALOG, choose

KEYS = ["architectures", "model_class", "model_type", "sentence_transformers", "sampling_rate"]
FILES = ["config.json", "model_args.json", "modules.json", "config_sentence_transformers.json"]
documents = json_values | st.dictionaries(st.sampled_from(KEYS), json_values)


def test_every_entry_is_a_public_handler():
    assert all(issubclass(getattr(surehand, each.class_name), surehand.Handler) for each in CATALOG)


@given(st.dictionaries(st.sampled_from(FILES), documents))
def test_any_folder_gets_a_handler_or_a_plain_error(tmp_path_factory, files):
    folder = tmp_path_factory.mktemp("any")
    for name, document in files.items():
        (folder / name).write_text(json.dumps(document))
    with suppress(SetupError):
        assert choose(folder, "any") in CATALOG

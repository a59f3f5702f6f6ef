"""On transformers 4, a model folder's own `generate` code runs only with `trust_remote_code`."""

import pytest

from support.huggingface_models import add_custom_generate
from support.simple_models import pretrained
from surehand import SimpleGenerator, TextGenerator
from surehand.testing import Client, SetupError


@pytest.mark.parametrize("handler", [TextGenerator, SimpleGenerator])
def test_a_custom_generate_file_runs_only_when_asked(handler, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(handler, "examples", ())
    folder = pretrained("gpt2", "ForCausalLM")
    mark = add_custom_generate(folder)
    with pytest.raises(SetupError, match="trust_remote_code"):
        Client(handler, folder)
    assert not mark.exists()
    if handler is TextGenerator:
        Client(handler, folder, options={"trust_remote_code": True})
        assert mark.exists()

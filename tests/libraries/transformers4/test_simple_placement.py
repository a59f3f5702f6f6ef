"""`place` on the SimpleTransformers wrappers that need transformers 4."""

import pytest

from support.simple_models import pretrained, trained
from surehand import place


@pytest.mark.parametrize(
    ("name", "model_type", "start"),
    [
        ("QuestionAnsweringModel", "auto", ("bert", "ForQuestionAnswering")),
        ("LanguageGenerationModel", "gpt2", ("gpt2", "ForCausalLM")),
    ],
)
def test_place_moves_a_wrapper_and_tells_it_so(name, model_type, start):
    wrapper, _ = trained(name, model_type, pretrained(*start))
    wrapper.model.train()
    assert place(wrapper, "meta") is wrapper
    assert {weight.device.type for weight in wrapper.model.parameters()} == {"meta"}
    assert str(wrapper.device) == "meta"
    assert not wrapper.model.training

"""`precision` for the SimpleTransformers wrappers that need transformers 4."""

import pytest

from support.precisions import assert_serves_in
from support.simple_models import pretrained, trained
from surehand import SimpleGenerator, SimpleQuestionAnswerer


@pytest.mark.parametrize(
    ("handler", "name", "model_type", "start"),
    [
        (
            SimpleQuestionAnswerer,
            "QuestionAnsweringModel",
            "auto",
            ("bert", "ForQuestionAnswering"),
        ),
        (SimpleGenerator, "LanguageGenerationModel", "gpt2", ("gpt2", "ForCausalLM")),
    ],
)
def test_a_wrapper_computes_in_half_precision(handler, name, model_type, start):
    assert_serves_in("bfloat16", handler, trained(name, model_type, pretrained(*start))[1])

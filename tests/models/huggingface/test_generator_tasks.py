"""Which of OpenAI's tasks a loaded generator does."""

import pytest

from support.huggingface_models import text_model
from surehand import TextGenerator, TextToText, serves
from surehand.core.tasks import tasks_of
from surehand.testing import Client


class WholeText(TextGenerator):
    def postprocess(self, result):
        return super().postprocess(result)[0]["generated_text"]


@serves("completions")
class NewText(TextGenerator):
    def postprocess(self, result):
        return super().postprocess(result, return_full_text=False)[0]["generated_text"]


@pytest.mark.parametrize(
    ("handler", "architecture", "tasks"),
    [
        (TextGenerator, "LlamaForCausalLM", {"chat", "completions"}),
        (TextGenerator, "GPT2LMHeadModel", {"completions"}),  # It has no chat template.
        (TextToText, "T5ForConditionalGeneration", {"completions"}),
        (WholeText, "LlamaForCausalLM", set()),
        (NewText, "LlamaForCausalLM", {"completions"}),
    ],
)
def test_a_generator_offers_only_the_tasks_that_its_answers_fit(handler, architecture, tasks):
    assert tasks_of(Client(handler, text_model(architecture)).handler) == tasks

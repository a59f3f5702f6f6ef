import math

import pytest
import torch

from support.stepping import alone, load
from surehand.tune.generated import TokenJudge, answer_with_tokens, to_judge


@pytest.mark.parametrize("architecture", ["LlamaForCausalLM", "BartForConditionalGeneration"])
def test_a_token_is_a_miss_if_it_is_under_half_as_likely_as_the_best(architecture):
    handler = load(architecture, eos_token_id=None, forced_eos_token_id=None, max_new_tokens=4)
    assert answer_with_tokens(handler)
    own = handler.postprocess(handler.predict([handler.preprocess("a film")])[0])
    assert own["start"] + own["new"] == alone(handler, "a film")
    assert to_judge([own], [own]) == []
    output = handler.model.generate(
        torch.tensor([own["prompt"]]), output_logits=True, return_dict_in_generate=True
    )
    last = output.logits[-1][0]
    others = [token for token in range(len(last)) if token != own["new"][-1]]
    answers = [{**own, "new": [*own["new"][:-1], token]} for token in others]
    expected = [int(last[token] < last.max() - math.log(2)) for token in others]
    assert TokenJudge(handler).predict(to_judge([own] * len(answers), answers)) == expected


def test_a_text_that_parts_early_loses_one_token_and_saved_penalties_count():
    handler = load("LlamaForCausalLM", eos_token_id=None, max_new_tokens=20, repetition_penalty=9.0)
    answer_with_tokens(handler)
    own = handler.postprocess(handler.predict([handler.preprocess("a film")])[0])
    unlikeliest = int(handler.model(torch.tensor([own["prompt"]])).logits[0, -1].argmin())
    rest = handler.model.generate(torch.tensor([[*own["prompt"], unlikeliest]]), max_new_tokens=19)
    parted = {**own, "new": rest[0, len(own["prompt"]) :].tolist()}
    assert parted["new"][1:] != own["new"][1:]
    assert TokenJudge(handler).predict(to_judge([own], [parted])) == [1]

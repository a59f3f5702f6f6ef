from functools import cache

import pytest
import transformers
from hypothesis import example, given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from surehand.models.huggingface.decoding.detokenizer import (
    Detokenizer,
    before_stop,
    removes_spaces,
)

# "é" is C3 A9, and "€" is E2 82 AC. A byte-level vocabulary spells those bytes as letters.
VOCABULARIES = {
    "byte level": ["a", "b", "ab", "Ġ", "Ġa", "Ġ.", "Ġ'", "Ġn", "t", "Ã", "©", "â", "Ĥ", "¬", "©Ã"],
    "byte fallback": [
        *("a", "b", "ab", "▁", "▁a", "▁.", "▁'", "▁n", "t"),
        *("<0xC3>", "<0xA9>", "<0xE2>", "<0x82>", "<0xAC>", "<0x61>"),
    ],
    "word pieces": ["a", "##b", "ab", ".", "'", "n", "##t", "t", "s", "é", *"€,?!b"],
}
DECODERS = {
    "byte level": decoders.ByteLevel(),
    "byte fallback": decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1, 0),
        ]
    ),
    "word pieces": decoders.WordPiece(cleanup=False),
}


@cache
def reader(kind, cleans_up):
    names = [*VOCABULARIES[kind], "<unk>"]
    core = Tokenizer(models.WordLevel({name: i for i, name in enumerate(names)}, "<unk>"))
    core.decoder = DECODERS[kind]
    core.pre_tokenizer = {
        "byte level": pre_tokenizers.ByteLevel(add_prefix_space=False),
        "byte fallback": pre_tokenizers.Metaspace(),
        "word pieces": pre_tokenizers.Whitespace(),
    }[kind]
    words = transformers.PreTrainedTokenizerFast(tokenizer_object=core, unk_token="<unk>")

    def decode(tokens, _=True):
        return words.decode(
            tokens, skip_special_tokens=True, clean_up_tokenization_spaces=cleans_up
        )

    return words, decode, removes_spaces(words, decode)


@pytest.mark.parametrize("cleans_up", [False, True])
@pytest.mark.parametrize("kind", VOCABULARIES)
@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    tokens=st.lists(st.integers(0, 15), max_size=14),
    stops=st.lists(st.sampled_from(["aa", "ab a", "ba", "é", " .", "tt"]), max_size=2),
)
@example(tokens=[9, 10, 15, 9], stops=[])
@example(tokens=[0, 6, 3, 5], stops=[])
def test_the_pieces_are_the_text_up_to_the_first_stop(kind, cleans_up, tokens, stops):
    words, decode, cleans = reader(kind, cleans_up)
    text, sent, read = Detokenizer(words, decode, stops, cleans), "", []
    for token in tokens:
        read.append(token)
        sent += text.add(token)
        assert text.has_stopped == any(stop in decode(read) for stop in stops)
        if text.has_stopped:
            break
    assert sent + text.finish() == before_stop(decode(read), stops)


def test_text_is_held_back_no_longer_than_needed():
    words, decode, cleans = reader("byte level", False)
    text = Detokenizer(words, decode, ["ba"], cleans)
    tokens = words.convert_tokens_to_ids(["a", "â", "Ĥ", "¬", "ab", "t", "b", "a"])
    assert list(map(text.add, tokens)) == ["a", "", "", "€", "a", "bt", "", ""]
    assert text.finish() == ""

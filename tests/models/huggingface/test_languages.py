import io
import json
import shutil
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import sentencepiece
import transformers

from support import huggingface_models as tiny
from support.huggingface_models import TEXTS, refusal
from surehand import TextToText
from surehand.testing import Client, SetupError

pytestmark = pytest.mark.filterwarnings("ignore:Recommended. pip install sacremoses")

# Each family's model, and its codes for German, French and English.
FAMILIES = {
    "Nllb": ("M2M100ForConditionalGeneration", "deu_Latn", "fra_Latn", "eng_Latn"),
    "M2M100": ("M2M100ForConditionalGeneration", "de", "fr", "en"),
    "MBart50": ("MBartForConditionalGeneration", "de_DE", "fr_XX", "en_XX"),
    "MBart": ("MBartForConditionalGeneration", "de_DE", "fr_XX", "en_XX"),
    "Marian": ("MarianMTModel", "deu", "fra", None),
}
LIMIT = {"max_new_tokens_limit": 8}


def tokenizer_of(family, folder):
    trained, pieces, words = io.BytesIO(), folder / "sentencepiece.bpe.model", folder / "vocab.json"
    kind = "bpe" if family == "Nllb" else "unigram"
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS), model_writer=trained, vocab_size=30, model_type=kind
    )
    pieces.write_bytes(trained.getvalue())
    cls = getattr(transformers, f"{family}Tokenizer")
    if family == "Nllb":
        return cls.from_pretrained(folder, additional_special_tokens=list(FAMILIES[family][1:]))
    if family not in ("M2M100", "Marian"):
        return cls.from_pretrained(folder)
    tokens = ["<s>", "<pad>", "</s>", "<unk>", ">>deu<<", ">>fra<<", *"▁abdfgilmnostw"]
    words.write_text(json.dumps({token: index for index, token in enumerate(tokens)}))
    files = [words, pieces] if family == "M2M100" else [pieces, pieces, words]
    return cls(*map(str, files))


@cache
def folder_of(family):
    with TemporaryDirectory() as scratch:
        words = tokenizer_of(family, Path(scratch))
        model_class = getattr(transformers, FAMILIES[family][0])
        config = model_class.config_class(
            **dict.fromkeys(("d_model", "encoder_ffn_dim", "decoder_ffn_dim"), 16),
            **dict.fromkeys(("encoder_layers", "decoder_layers", "pad_token_id"), 1),
            **dict.fromkeys(("eos_token_id", "decoder_start_token_id"), 2),
            **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 2),
            vocab_size=150 if family == "M2M100" else len(words),
            init_std=1.0,
            # Tied, a random model repeats its last token. transformers 4 cannot save it untied.
            tie_word_embeddings=family == "Marian" or transformers.__version__ < "5",
        )
        return tiny.save(model_class, config, words)


@cache
def client_of(family):
    return Client(TextToText, folder_of(family), options=LIMIT)


@cache
def translated(family, source, target):
    """Translate as each family's documentation does."""
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder_of(family))
    words = transformers.AutoTokenizer.from_pretrained(folder_of(family))
    prefix, settings = f">>{target}<< ", {}
    if family != "Marian":
        words.src_lang = source
        name = "decoder_start_token_id" if family == "MBart" else "forced_bos_token_id"
        token = f"__{target}__" if family == "M2M100" else target
        prefix, settings = "", {name: words.convert_tokens_to_ids(token)}
    inputs = (words(prefix + text, return_tensors="pt") for text in TEXTS)
    rows = (model.generate(**each, **settings, max_new_tokens=8)[0] for each in inputs)
    plain = {"skip_special_tokens": True, "clean_up_tokenization_spaces": False}
    return [{"generated_text": words.decode(row, **plain)} for row in rows]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_request_names_its_languages_and_the_next_does_not_inherit_them(family):
    _, german, french, english = FAMILIES[family]
    client, source = client_of(family), english and german
    assert translated(family, english, french) != translated(family, english, german)
    answers = client.predict(TEXTS, src_lang=source, tgt_lang=french)
    assert answers == translated(family, source, french)
    assert client.predict(TEXTS, tgt_lang=german) == translated(family, english, german)


def test_options_give_the_default_languages():
    options = {"src_lang": "deu_Latn", "tgt_lang": "fra_Latn", **LIMIT}
    client = Client(TextToText, folder_of("Nllb"), options=options)
    expected = translated("Nllb", "deu_Latn", "fra_Latn")
    assert expected != translated("Nllb", "eng_Latn", "fra_Latn")
    assert client.predict(TEXTS) == expected
    assert client.predict(TEXTS, tgt_lang="eng_Latn") == translated("Nllb", "deu_Latn", "eng_Latn")


def test_texts_for_different_languages_may_share_a_chunk():
    class ByItem(TextToText):
        def preprocess(self, item: tuple[str, str]):
            return super().preprocess(item[0], tgt_lang=item[1])

    targets = ["deu_Latn", "fra_Latn", "deu_Latn"]
    expected = [translated("Nllb", "eng_Latn", each)[at] for at, each in enumerate(targets)]
    client = Client(ByItem, folder_of("Nllb"), options=LIMIT)
    assert client.predict(list(zip(TEXTS, targets))) == expected


@pytest.mark.parametrize("family", ["Nllb", "M2M100", "MBart50"])
def test_a_many_to_many_model_asks_for_a_target(family):
    assert 'Name one as "tgt_lang"' in refusal(client_of(family), "good")


@pytest.mark.parametrize("file", ["generation_config.json", "tokenizer_config.json"])
def test_a_target_that_was_saved_with_the_model_is_the_default(file, tmp_path):
    folder = shutil.copytree(folder_of("Nllb"), tmp_path / "tuned")
    french = client_of("Nllb").handler.tokenizer.convert_tokens_to_ids("fra_Latn")
    generation = {"forced_bos_token_id": french, "_from_model_config": False}
    tiny.edit_json(folder / file, **(generation if "gen" in file else {"tgt_lang": "fra_Latn"}))
    answers = Client(TextToText, folder, options=LIMIT).predict(TEXTS)
    assert answers == translated("Nllb", "eng_Latn", "fra_Latn")


def test_a_subclass_may_still_set_the_target_itself():
    class French(TextToText):
        def load(self, model_dir, device):
            model = super().load(model_dir, device)
            model.generation_config.forced_bos_token_id = self.tokenizer.get_lang_id("fr")
            return model

    client = Client(French, folder_of("M2M100"), options=LIMIT)
    assert client.predict(TEXTS) == translated("M2M100", "en", "fr")


def test_a_text_may_carry_marians_mark_itself():
    marked = [f">>fra<< {text}" for text in TEXTS]
    assert client_of("Marian").predict(marked) == translated("Marian", None, "fra")


@pytest.mark.parametrize(
    ("family", "text", "parameters", "message"),
    [
        ("Nllb", "a", {"tgt_lang": "fra"}, 'Did you mean "fra_Latn"?'),
        ("Nllb", "a", {"tgt_lang": "fra_Latn", "src_lang": "DEU_LATN"}, '"deu_Latn"?'),
        ("Nllb", "a", {"tgt_lang": ""}, "codes include"),
        ("MBart50", "a", {"tgt_lang": "fr_FR"}, 'Did you mean "fr_XX"?'),
        ("M2M100", "a", {"tgt_lang": "fra"}, 'Did you mean "fr"?'),
        ("Marian", ">>fr<< a", {}, 'Did you mean "fra"?'),
        ("Marian", ">>fra<< a", {"tgt_lang": "deu"}, "starts with >>fra<<"),
        ("Marian", "a", {"src_lang": "deu"}, "unknown parameter"),
    ],
)
def test_bad_languages_are_refused(family, text, parameters, message):
    assert message in refusal(client_of(family), text, **parameters)


def test_a_bad_default_language_is_refused_at_load():
    with pytest.raises(SetupError, match='Did you mean "fra_Latn"'):
        Client(TextToText, folder_of("Nllb"), options={"tgt_lang": "fra"})
    with pytest.raises(SetupError, match="no language codes"):
        Client(TextToText, tiny.text_model("T5ForConditionalGeneration"), options={"tgt_lang": "a"})


@pytest.mark.parametrize("family", ["MBart50", "Marian"])
def test_auto_lets_the_model_choose_its_language(family):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder_of(family))
    words = transformers.AutoTokenizer.from_pretrained(folder_of(family))
    ids = model.generate(**words(TEXTS[1], return_tensors="pt"), max_new_tokens=8)
    client = Client(TextToText, folder_of(family), options={"tgt_lang": "auto", **LIMIT})
    expected = words.decode(ids[0], skip_special_tokens=True)
    assert client.predict([TEXTS[1]]) == [{"generated_text": expected}]

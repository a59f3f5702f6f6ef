import base64
import json
import threading
import weakref
from functools import cache
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from PIL import Image

from support import huggingface_models as tiny
from support.huggingface_models import close_to, opened, picture, pipeline, refusal, wav
from support.pictures import ENCODINGS, PLAIN
from support.sounds import LOSSLESS, encoded, tone
from surehand import AnyPipeline, place
from surehand.models.images import to_png
from surehand.testing import Client, SetupError

PICTURES = [picture(), picture(64, 48, "L", "JPEG")]
NOISES = [np.random.default_rng(0).integers(-9000, 9000, n, np.int16) for n in (4000, 7000)]
SOUNDS = [wav(noise.tobytes()) for noise in NOISES]
MASKED = ["a [MASK] film", "[MASK] was not good but [MASK] was long"]
LABELS = {"candidate_labels": ["good", "bad film"]}
TABLE = {"table": {"who": ["ada", "bob"], "in": ["london", "a film"]}, "query": "who sang?"}
WORDS = [["ada", [0, 0, 50, 20]], ["sang", [60, 0, 99, 20]], ["london", [0, 30, 50, 50]]]
PAGE = {"question": "who?", "word_boxes": WORDS}
VISION = tiny.sizes(image_size=32, patch_size=16)


def word_file(tmp):
    path = Path(tmp, "vocab.txt")
    path.write_text("\n".join([*tiny.vocabulary(), "[EMPTY]"]))
    return str(path)


def letter_file(tmp):
    path = Path(tmp, "vocab.json")
    letters = ["<pad>", "<s>", "</s>", "<unk>", "|", " ", *"abcdefghijklmnopqrstuvwxyz"]
    path.write_text(json.dumps({letter: index for index, letter in enumerate(letters)}))
    return str(path)


def listener(architecture, *others):
    convolutions = {"conv_dim": [8, 8], "conv_stride": [8, 8], "conv_kernel": [8, 8]}
    config = transformers.Wav2Vec2Config(**tiny.sizes(num_labels=3, **convolutions))
    extractor = transformers.Wav2Vec2FeatureExtractor()
    return tiny.save(getattr(transformers, architecture), config, extractor, *others)


def two_towers(architecture, *processors, **settings):
    model_class = getattr(transformers, architecture)
    text = tiny.text_sizes(encoder_hidden_size=16, sep_token_id=3, num_hidden_layers=2)
    config = model_class.config_class(text_config=text, vision_config=VISION, **settings)
    return tiny.save(model_class, config, *processors)


def captioner(tmp):
    words = transformers.BertTokenizerFast(word_file(tmp))
    processor = transformers.BlipProcessor(tiny.image_processor("Blip"), words)
    return two_towers("BlipForConditionalGeneration", processor)


def speaker(tmp):
    narrow = {"upsample_initial_channel": 16, "flow_size": 16, "spectrogram_bins": 8, "ffn_dim": 8}
    steady = {"noise_scale": 0.0, "noise_scale_duration": 0.0, "initializer_range": 0.02}
    config = transformers.VitsConfig(**tiny.sizes(**narrow, **steady))
    words = transformers.VitsTokenizer(letter_file(tmp), phonemize=False)
    return tiny.save(transformers.VitsModel, config, words)


def pyramid(architecture, family, **processing):
    stages = {"hidden_sizes": [8] * 4, "depths": [1] * 4, "num_attention_heads": [1] * 4}
    processor = tiny.image_processor(family, **processing)
    return tiny.vision_model(architecture, processor, decoder_hidden_size=8, **stages)


BUILDERS = {
    "fill-mask": lambda _: tiny.text_model("BertForMaskedLM"),
    "feature-extraction": lambda _: tiny.text_model("BertForMaskedLM"),
    "text-classification": lambda _: tiny.text_model("BertForSequenceClassification"),
    "token-classification": lambda _: tiny.text_model("BertForTokenClassification"),
    "zero-shot-classification": lambda _: tiny.text_model(
        "BertForSequenceClassification", label2id={"contradiction": 0, "entailment": 1}
    ),
    "text-to-audio": speaker,
    "table-question-answering": lambda tmp: tiny.text_model(
        "TapasForQuestionAnswering", transformers.TapasTokenizer(word_file(tmp)), vocab_size=99
    ),
    "document-question-answering": lambda _: tiny.text_model(
        "LayoutLMForQuestionAnswering", tiny.tokenizer(typed=True)
    ),
    "image-classification": lambda _: tiny.vision_model("ViTForImageClassification"),
    "image-feature-extraction": lambda _: tiny.vision_model("ViTModel"),
    "image-segmentation": lambda _: pyramid("SegformerForSemanticSegmentation", "Segformer"),
    "depth-estimation": lambda _: pyramid("GLPNForDepthEstimation", "GLPN", size_divisor=32),
    "object-detection": lambda _: tiny.vision_model(
        "YolosForObjectDetection", tiny.image_processor("Yolos"), image_size=[32, 32]
    ),
    "zero-shot-image-classification": lambda _: two_towers(
        "CLIPModel", tiny.image_processor(), tiny.tokenizer()
    ),
    "zero-shot-object-detection": lambda _: two_towers(
        "OwlViTForObjectDetection",
        tiny.image_processor("OwlViT"),
        tiny.tokenizer(),
        projection_dim=16,
    ),
    "image-text-to-text": captioner,
    "audio-classification": lambda _: listener("Wav2Vec2ForSequenceClassification"),
    "automatic-speech-recognition": lambda tmp: listener(
        "Wav2Vec2ForCTC", transformers.Wav2Vec2CTCTokenizer(letter_file(tmp))
    ),
}
NAMED = ("feature-extraction", "image-feature-extraction", "zero-shot-classification")
OPTIONS = {
    **{task: {"task": task} for task in NAMED},
    "image-text-to-text": {"parameters": {"max_new_tokens": 8}},
}


@pytest.fixture(scope="module")
def folder_for(tmp_path_factory):
    return cache(lambda task: BUILDERS[task](tmp_path_factory.mktemp("parts")))


@pytest.fixture(scope="module")
def client_for(folder_for):
    """Most tasks are left for the handler to work out."""
    return cache(lambda task: Client(AnyPipeline, folder_for(task), options=OPTIONS.get(task)))


def as_sent(value):
    if isinstance(value, dict):
        return {key: as_sent(each) for key, each in value.items()}
    if isinstance(value, list):
        return [as_sent(each) for each in value]
    return {"b64": base64.b64encode(to_png(value)).decode()} if hasattr(value, "save") else value


def as_the_library_takes(item):
    if item in SOUNDS:
        return NOISES[SOUNDS.index(item)].astype(np.float32) / 2**15
    if item is PAGE:
        return {**item, "image": None}
    return opened(item) if isinstance(item, bytes) else json.loads(json.dumps(item))


CASES = {
    "fill-mask": (MASKED, {"top_k": 2}),
    "feature-extraction": (tiny.TEXTS, {}),
    "text-classification": (tiny.TEXTS, {"top_k": 2}),
    "token-classification": (tiny.TEXTS, {}),
    "zero-shot-classification": (
        tiny.TEXTS,
        {**LABELS, "hypothesis_template": "it was {}", "multi_label": True},
    ),
    "text-to-audio": (["a", "ab"], {}),
    "table-question-answering": ([TABLE], {}),
    "document-question-answering": ([PAGE], {"top_k": 2}),
    "image-classification": (PICTURES, {"top_k": 1}),
    "image-feature-extraction": (PICTURES, {}),
    "image-segmentation": (PICTURES, {}),
    "depth-estimation": (PICTURES[1:], {}),
    "object-detection": (PICTURES, {"threshold": 0.0}),
    "zero-shot-image-classification": (PICTURES, LABELS),
    "zero-shot-object-detection": (PICTURES, {**LABELS, "threshold": 0.0, "top_k": 3}),
    "audio-classification": (SOUNDS, {"top_k": 2}),
    "automatic-speech-recognition": (SOUNDS, {}),
}


@pytest.mark.parametrize("task", CASES)
def test_an_item_gets_the_pipelines_answer_for_it_alone(client_for, folder_for, task):
    items, parameters = CASES[task]
    run = pipeline(task, folder_for(task))
    expected = [run(as_the_library_takes(item), **parameters) for item in items]
    assert all(expected)
    assert client_for(task).predict(items, **parameters) == close_to(as_sent(expected))


@pytest.mark.parametrize(
    ("task", "parameters"),
    [
        ("fill-mask", {"targets": ["good", "Bad"]}),
        ("text-classification", {"top_k": 2, "function_to_apply": "none"}),
        ("token-classification", {"aggregation_strategy": "first"}),
        ("token-classification", {"ignore_labels": ["LABEL_0"]}),
        ("document-question-answering", {"top_k": 9, "max_answer_len": 1}),
        ("image-classification", {"function_to_apply": "sigmoid"}),
        ("image-feature-extraction", {"pool": True}),
        ("audio-classification", {"function_to_apply": "none"}),
        ("automatic-speech-recognition", {"return_timestamps": "word"}),
        ("automatic-speech-recognition", {"return_timestamps": "char"}),
    ],
)
def test_a_task_takes_its_own_parameters(client_for, folder_for, task, parameters):
    items, run = CASES[task][0], pipeline(task, folder_for(task))
    expected = close_to([run(as_the_library_takes(item), **parameters) for item in items])
    assert client_for(task).predict(items, **parameters) == expected
    assert client_for(task).predict(items) != expected


def test_a_parameter_that_asks_for_nothing_is_accepted(client_for):
    client = client_for("automatic-speech-recognition")
    assert client.predict(SOUNDS, top_k=None, return_timestamps=False) == client.predict(SOUNDS)


def test_a_subclass_keeps_a_parameter_that_another_task_has_too(folder_for):
    class Tagging(AnyPipeline):
        def postprocess(self, answer, language: str = "en"):
            return language

    client = Client(Tagging, folder_for("fill-mask"))
    assert client.predict(MASKED[:1], language="xx") == ["xx"]
    assert "are: language, targets, top_k." in refusal(client, MASKED[0], zzz=1)


def test_pool_is_refused_if_the_model_has_no_pooled_output():
    folder = pyramid("SegformerModel", "Segformer")
    client = Client(AnyPipeline, folder, options={"task": "image-feature-extraction"})
    assert "no pooled output" in refusal(client, PICTURES[0], pool=True)


def test_a_page_may_have_an_id_and_come_as_a_form(client_for):
    client = client_for("document-question-answering")
    sent = {**PAGE, "id": 7, "word_boxes": json.dumps(WORDS)}
    assert client.predict([sent]) == client.predict([PAGE])


def test_one_picture_gets_one_answer(client_for):
    client = client_for("image-feature-extraction")
    expected = client.predict([PLAIN]) * len(ENCODINGS)
    assert client.predict(list(ENCODINGS.values())) == close_to(expected)


@pytest.mark.parametrize("name", LOSSLESS)
def test_one_sound_gets_one_answer(client_for, name):
    client = client_for("audio-classification")
    (expected,), (answer,) = (client.predict([each]) for each in (encoded(tone()), LOSSLESS[name]))
    assert answer == [
        {**each, "score": pytest.approx(each["score"], abs=0.01)} for each in expected
    ]


def test_an_image_is_described_with_or_without_a_prompt(client_for, folder_for):
    task, image = "image-text-to-text", PICTURES[0]
    run = pipeline(task, folder_for(task))
    expected = [run(opened(image), text=text, max_new_tokens=4) for text in ("a film", "")]
    items = [{"image": image, "text": "a film"}, image]
    assert client_for(task).predict(items, max_new_tokens=4) == expected


def test_a_model_with_a_chat_template_is_asked_through_it():
    words = tiny.tokenizer(framed=False)
    words.add_special_tokens({"additional_special_tokens": ["<image>"]})
    template = "<image> {{ messages[0].content[1].text }} why:"
    processor = transformers.LlavaProcessor(
        tiny.image_processor("CLIP", size={"shortest_edge": 32}, crop_size=32),
        words,
        patch_size=16,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template=template,
    )
    config = transformers.LlavaConfig(
        vision_config=transformers.CLIPVisionConfig(**VISION),
        text_config=transformers.LlamaConfig(**tiny.text_sizes(vocab_size=len(words))),
        image_token_index=words.convert_tokens_to_ids("<image>"),
    )
    folder = tiny.save(transformers.LlavaForConditionalGeneration, config, processor)
    client = Client(AnyPipeline, folder, options={"parameters": {"max_new_tokens": 4}})
    expected = pipeline("image-text-to-text", folder)(
        opened(PICTURES[0]), text="<image> who why:", max_new_tokens=4, return_full_text=False
    )
    answer = client.predict([{"image": PICTURES[0], "text": "who"}])[0][0]
    assert answer == {"input_text": "who", "generated_text": expected[0]["generated_text"]}
    assert "stands for" in refusal(client, {"image": PICTURES[0], "text": "<image>"})

    whole, saved = answer["generated_text"], Path(folder, "generation_config.json")
    tiny.edit_json(saved, _from_model_config=False, stop_strings=[whole.strip(" #")[0]])
    client = Client(AnyPipeline, folder, options={"parameters": {"max_new_tokens": 4}})
    cut = client.predict([{"image": PICTURES[0], "text": "who"}])[0][0]["generated_text"]
    assert whole.startswith(cut)
    assert cut != whole


@pytest.mark.parametrize("task", ["feature-extraction", "zero-shot-classification"])
def test_a_long_text_is_truncated(client_for, task):
    parameters = CASES[task][1]
    answers = client_for(task).predict(["good " * 100, "good " * 50_000], **parameters)
    first, second = (answer if isinstance(answer, list) else answer["scores"] for answer in answers)
    assert first == close_to(second)


@pytest.fixture
def web():
    """A loopback server's address, and the paths that it was asked for."""
    asked = []

    class Recorder(BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(self.path)
            self.send_error(404)

    with HTTPServer(("127.0.0.1", 0), Recorder) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/file", asked
        server.shutdown()


@pytest.mark.parametrize(
    ("task", "content", "wrap"),
    [
        ("object-detection", PICTURES[0], str),
        ("object-detection", PICTURES[0], lambda place: {"image": place}),
        ("automatic-speech-recognition", SOUNDS[0], str),
        ("image-text-to-text", PICTURES[0], str),
        ("image-text-to-text", PICTURES[0], lambda place: {"image": place, "text": "a"}),
        ("document-question-answering", PICTURES[0], lambda place: {**PAGE, "image": place}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_no_path_or_url_is_opened(client_for, web, tmp_path, task, content, wrap):
    url, asked = web
    path = tmp_path / "file.bin"
    path.write_bytes(content)
    for location in (url, str(path)):
        refusal(client_for(task), wrap(location))
    assert not asked


@pytest.mark.parametrize(
    ("task", "item", "parameters", "message"),
    [
        ("fill-mask", "no mask", {}, "number of [MASK]"),
        ("fill-mask", "[MASK] " * 33, {}, "number of [MASK]"),
        ("fill-mask", "a " * 99 + "[MASK]", {}, "more than"),
        ("fill-mask", "\ud800[MASK]", {}, "surrogate"),
        ("fill-mask", {"text": "[MASK]"}, {}, "expected text"),
        ("fill-mask", "[MASK]", {"top_k": 101}, "top_k"),
        ("fill-mask", "[MASK]", {"threshold": 0.5}, "The choices are: targets, top_k."),
        ("fill-mask", "[MASK]", {"treshold": 0.5}, "The choices are: targets, top_k."),
        ("fill-mask", "[MASK]", {"targets": ["good", "goodish"]}, '"goodish" is not one token'),
        ("fill-mask", "[MASK]", {"targets": []}, "number of targets"),
        ("automatic-speech-recognition", SOUNDS[0], {"language": "fr"}, "are: return_timestamps."),
        ("automatic-speech-recognition", SOUNDS[0], {"return_timestamps": True}, '"word" or'),
        ("image-segmentation", PICTURES[0], {"subtask": "panoptic"}, "does not do panoptic"),
        ("image-segmentation", PICTURES[0], {"mask_threshold": 2}, "from 0 to 1"),
        ("image-text-to-text", {"image": PICTURES[0], "prompt": "a"}, {}, '"text" is missing'),
        ("document-question-answering", {**PAGE, "top_k": 2}, {}, "no effect inside an item"),
        ("document-question-answering", {**PAGE, "imgae": "a"}, {}, 'Did you mean "image"'),
        ("feature-extraction", "", {}, "empty"),
        ("feature-extraction", "\ud800", {}, "surrogate"),
        ("feature-extraction", 7, {}, "expected text"),
        ("zero-shot-classification", "a", {}, "candidate_labels"),
        ("zero-shot-classification", "a", {"candidate_labels": ["a"] * 101}, "number of"),
        ("zero-shot-classification", "a", {"candidate_labels": ["a " * 99]}, "label has more"),
        ("zero-shot-classification", "a", {**LABELS, "hypothesis_template": "{}{:>99}"}, "braces"),
        ("object-detection", b"", {}, "whole image"),
        ("depth-estimation", picture(1600, 1600, "1"), {}, "number of pixels"),
        ("table-question-answering", {**TABLE, "query": "a " * 99}, {}, "query has more"),
        ("table-question-answering", {**TABLE, "table": {"a": ["a"], "b": []}}, {}, "one length"),
        ("table-question-answering", {**TABLE, "query": ""}, {}, "empty"),
        ("document-question-answering", {"question": "who?"}, {}, "word_boxes"),
        (
            "document-question-answering",
            {**PAGE, "word_boxes": [["a", [0, 0, 9, 1001]]]},
            {},
            "box",
        ),
        ("audio-classification", b"RIFF", {}, "WAV"),
        ("audio-classification", wav(b""), {}, "lasts 0.00 s"),
        ("audio-classification", wav(bytes(61 * 4000), 4000, 1), {}, "more than 60 s"),
        ("audio-classification", wav(bytes(20), 1), {}, "samples a second"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) and value.isascii() else "",
)
def test_bad_requests_are_refused(client_for, task, item, parameters, message):
    assert message in refusal(client_for(task), item, **parameters)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "which task"),
        ({"task": "fill_mask"}, 'Did you mean "fill-mask"'),
        ({"task": "video-classification"}, "define preprocess"),
        ({"task": "translation_en_to_fr"}, "Remove the task option"),
        ({"task": "fill-mask"}, "would be random"),
    ],
)
def test_a_task_that_cannot_be_served_is_refused_at_load(options, message):
    with pytest.raises(SetupError, match=message):
        Client(AnyPipeline, tiny.text_model("BertModel"), options=options)


def test_a_subclass_that_reads_its_own_items_may_name_any_task():
    class Continuing(AnyPipeline):
        def preprocess(self, item: str):
            return item

    folder = tiny.text_model("GPT2LMHeadModel")
    parameters = {"do_sample": False, "max_new_tokens": 3}
    expected = pipeline("text-generation", folder)("good", **parameters)
    client = Client(Continuing, folder, options={"parameters": parameters})
    assert client.predict(["good"]) == [expected]


def test_the_example_handler_has_labels_of_its_own(folder_for):
    task = "zero-shot-classification"
    expected = pipeline(task, folder_for(task))("good", ["business", "film", "sport"])
    client = Client(tiny.example_handler("any_pipeline"), folder_for(task))
    assert client.predict(["good"]) == [close_to(expected)]
    assert client.predict(["good"], candidate_labels=["a"])[0]["labels"] == ["a"]


def test_place_moves_a_pipeline_and_its_idea_of_its_device(folder_for):
    moved = place(transformers.pipeline("fill-mask", folder_for("fill-mask"), device="cpu"), "meta")
    assert {weight.device for weight in moved.model.parameters()} == {torch.device("meta")}
    assert moved.device == torch.device("meta")


def test_a_folder_that_names_a_head_but_lacks_its_weights_is_refused():
    folder = tiny.text_model("BertForMaskedLM")
    tiny.drop_weights(folder, "cls.")
    with pytest.raises(SetupError, match=r"no weights for cls\."):
        Client(AnyPipeline, folder)


def test_weights_that_only_training_uses_may_be_missing():
    folder = listener("Wav2Vec2ForSequenceClassification")
    expected = Client(AnyPipeline, folder).predict(SOUNDS)
    tiny.drop_weights(folder, "wav2vec2.masked_spec_embed")
    assert Client(AnyPipeline, folder).predict(SOUNDS) == close_to(expected)


def test_few_large_pictures_are_held_at_once(folder_for):
    decoded, held = [], []

    class Counting(AnyPipeline):
        def preprocess(self, item):
            call = super().preprocess(item)
            decoded.append(weakref.ref(call.argument))
            held.append(sum(image() is not None for image in decoded))
            return call

    client = Client(Counting, folder_for("image-classification"))
    client.predict([to_png(Image.new("1", (2000, 1500)))] * 12)
    assert max(held) <= 6

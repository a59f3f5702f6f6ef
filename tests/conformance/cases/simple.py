"""SimpleTransformers models, compared with their wrappers."""

from scipy.special import softmax

from conformance.case import Case
from conformance.cases.huggingface import QUESTIONS
from support import simple_models as tiny
from support.simple_models import predict_alone, sentences

_TEXTS = {"items": sentences(1, 4, 9, 20), "overlong": sentences(700)}
_TAGGING = {
    **_TEXTS,
    "parameters": {"ignore_labels": []},
    "comparable": lambda words: [{each["word"]: each["entity"]} for each in words],
}


def _trained(name, architecture, head="", model_type=None, **args):
    start = lambda: tiny.pretrained(architecture, head)  # noqa: E731
    return lambda _: tiny.trained(name, model_type or architecture, start(), **args)[1]


def _claiming(tokens, save):
    def changed(root):
        tiny.change_saved_args(folder := save(root), max_seq_length=tokens)
        return folder

    return changed


def _wrapper(name, model_type, ask, **args):
    def library(folder):
        wrapper = tiny.open_wrapper(name, model_type, folder, args)
        return lambda item: ask(wrapper, item)

    return library


def _label(wrapper, text):
    (label,), (logits,) = predict_alone(wrapper, [text])
    return {"label": str(label), "score": softmax(logits).max()}


def _labels(wrapper, text):
    (applies,), (scores,) = predict_alone(wrapper, [text])
    return {str(index): score for index, score in enumerate(scores) if applies[index]}


def _tags(wrapper, text):
    return predict_alone(wrapper, [text])[0][0]


def _answer(wrapper, item):
    asked = {"context": item["context"], "qas": [{"id": 0, "question": item["question"]}]}
    (texts,), (scores,) = predict_alone(wrapper, [asked])
    text, score = texts["answer"][0], scores["probability"][0]
    # With no span to offer, the library puts this placeholder before the empty answer.
    return ["", 1 - score] if text == "empty" else [text, score]


def _rewritten(wrapper, text):
    return {"generated_text": predict_alone(wrapper, [text])[0]}


def _continued(wrapper, text):
    return [{"generated_text": wrapper.generate(text, {"do_sample": False, "max_length": 4})[0]}]


def _vector(wrapper, text):
    return wrapper.encode_sentences([text], combine_strategy="mean")[0]


CASES = {
    "simple-classifier": Case(
        "SimpleClassifier",
        lambda _: tiny.classifier(num_labels=3)[1],
        _wrapper("ClassificationModel", "bert", _label),
        **_TEXTS,
    ),
    "simple-roberta-claiming-too-much": Case(
        "SimpleClassifier",
        lambda _: tiny.classifier("roberta", max_seq_length=514)[1],
        _wrapper("ClassificationModel", "roberta", _label, max_seq_length=512),
        is_packed=False,
        **_TEXTS,
    ),
    "simple-multi-label": Case(
        "SimpleMultiLabel",
        lambda _: tiny.classifier("bert", 4, "MultiLabelClassificationModel")[1],
        _wrapper("MultiLabelClassificationModel", "bert", _labels),
        comparable=lambda labels: {each["label"]: each["score"] for each in labels},
        **_TEXTS,
    ),
    "simple-ner": Case(
        "SimpleNER",
        lambda _: tiny.tagger()[1],
        _wrapper("NERModel", "bert", _tags),
        **_TAGGING,
    ),
    "simple-roberta-ner-claiming-too-much": Case(
        "SimpleNER",
        _claiming(514, lambda _: tiny.tagger("roberta")[1]),
        _wrapper("NERModel", "roberta", _tags, max_seq_length=512),
        is_packed=False,
        **_TAGGING,
    ),
    "simple-bart-claiming-too-much": Case(
        "SimpleSeq2Seq",
        _claiming(128, _trained("Seq2SeqModel", "bart", "ForSeq2SeqLM", max_length=8)),
        _wrapper("Seq2SeqModel", "bart", _rewritten, max_seq_length=64),
        unused="final_logits_bias",
        is_packed=False,
        **_TEXTS,
    ),
    "simple-t5": Case(
        "SimpleT5",
        _trained("T5Model", "t5", "ForSeq2SeqLM", max_length=8),
        _wrapper("T5Model", "t5", _rewritten),
        **_TEXTS,
    ),
    "simple-seq2seq": Case(
        "SimpleSeq2Seq",
        _trained("Seq2SeqModel", "bart", "ForSeq2SeqLM", max_length=8),
        _wrapper("Seq2SeqModel", "bart", _rewritten),
        unused="final_logits_bias",
        **_TEXTS,
    ),
    "simple-representation": Case(
        "SimpleRepresentation",
        _trained("RepresentationModel", "bert"),
        _wrapper("RepresentationModel", "bert", _vector),
        unused="pooler",
        **_TEXTS,
    ),
    "simple-answerer": Case(
        "SimpleQuestionAnswerer",
        _trained(
            *("QuestionAnsweringModel", "bert", "ForQuestionAnswering", "auto"),
            doc_stride=12,
            max_query_length=8,
        ),
        _wrapper("QuestionAnsweringModel", "auto", _answer),
        items=[{"question": "who wrote", "context": text} for text in sentences(3, 12, 25)],
        overlong=QUESTIONS["overlong"],
        empty=QUESTIONS["empty"],
        comparable=lambda answer: [answer["answer"], answer["score"]],
        environment="transformers4",
    ),
    "simple-generator": Case(
        "SimpleGenerator",
        _trained("LanguageGenerationModel", "gpt2", "ForCausalLM"),
        _wrapper("LanguageGenerationModel", "gpt2", _continued),
        parameters={"do_sample": False, "max_new_tokens": 4},
        environment="transformers4",
        **_TEXTS,
    ),
}

import pytest
from hypothesis import given
from hypothesis import strategies as st

from surehand.repository.hub_files import needed

SHARDS = "model.safetensors.index.json model-00001-of-00002.safetensors"
OLD_SHARDS = "pytorch_model.bin.index.json pytorch_model-00001-of-00002.bin"
REPOSITORIES = [
    (
        "config.json model.safetensors LICENSE",
        "pytorch_model.bin tf_model.h5 flax_model.msgpack rust_model.ot model.onnx 64.tflite "
        "onnx/model.onnx onnx/config.json openvino/openvino_model.bin README.md .gitattributes "
        "coreml/a.mlpackage/Data/weight.bin news-q4.gguf images/chart.PNG",
    ),
    ("model.safetensors", f"{SHARDS} {OLD_SHARDS} open_clip_pytorch_model.bin model.pt"),
    (SHARDS, f"{OLD_SHARDS} consolidated.safetensors consolidated.00.pth original/params.json"),
    (OLD_SHARDS, "tf_model-00001-of-00002.h5 tf_model.h5.index.json"),
    (
        "model.safetensors.index.json layers-0.safetensors",
        "pytorch_model.bin consolidated.safetensors.index.json",
    ),
    (
        "pytorch_model.bin",
        "model.fp16.safetensors pytorch_model.fp16.bin model.fp32-00001-of-00002.safetensors "
        "model.safetensors.index.fp32.json",
    ),
    (
        "model.safetensors 2_Dense/pytorch_model.bin 3_Dense/model.safetensors",
        "3_Dense/pytorch_model.bin",
    ),
    (
        "adapter_config.json adapter_model.safetensors other/adapter_model.bin",
        "adapter_model.bin training_args.bin optimizer.pt scheduler.pt rng_state_0.pth "
        "checkpoint-500/adapter_config.json last-checkpoint/model.safetensors runs/a/hparams.yaml",
    ),
    (
        "model.safetensors model_head.pkl head.pt modeling_news.py tokenizer.model a.tiktoken "
        "source.spm bpe.codes vocab.txt.gz chat_template.jinja additional_chat_templates/a.jinja "
        "language_model/5gram.bin",
        "",
    ),
    ("model.joblib a.pkl booster.ubj model.txt model.json b.skops", "b.pkl b.joblib"),
    ("config.json metadata.json model.weights.h5", ""),
    (
        "onnx/model.onnx onnx/model.onnx_data onnx/weights.bin",
        "onnx/model_fp16.onnx onnx/model_fp16.onnx_data onnx/model_quantized.onnx "
        "onnx/model_O2.onnx onnx/model_qint8_arm64.onnx onnx/model_q4f16.onnx",
    ),
    ("model_int8.onnx model_int8.onnx.data scaler.pkl", ""),
    ("", "../config.json /config.json a/../../config.json surehand-prepared/a/model.onnx"),
]
NAMES = sorted({name for row in REPOSITORIES for name in " ".join(row).split()})


@pytest.mark.parametrize(("wanted", "others"), REPOSITORIES)
def test_the_files_of_a_repository(wanted, others):
    assert needed(f"{wanted} {others}".split()) == sorted(wanted.split())


@given(st.lists(st.tuples(st.sampled_from(NAMES) | st.text(), st.booleans()), max_size=40))
def test_the_choice_is_the_same_in_a_cache_that_holds_more(files):
    chosen = needed(name for name, _ in files)
    assert needed([*chosen, *(name for name, is_cached in files if is_cached)]) == chosen

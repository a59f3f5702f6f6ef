"""Real transformers models, tiny and with random weights, and ways to compare their answers."""

import io
import json
import string
import wave
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load, save_file

from surehand.core.engine.discovery import HandlerFile
from surehand.testing import RequestError

TEXTS = [
    "good",
    "the film was not good but it was long",
    "Ada sang in London.",
    "a bad film",
    "who was in the film and why was it so long and so bad?",
]
POSITIONS = 48
_WORDS = "the a film was good bad not but it long and so who in why ada sang london"
_SCRATCH = TemporaryDirectory()

# Each config class reads its own names from these. Large weights make answers tell texts apart.
_SIZES = {
    "hidden_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "intermediate_size": 32,
    "initializer_range": 0.5,
}
_SEQ2SEQ_SIZES = {
    **dict.fromkeys(("encoder_layers", "decoder_layers"), 1),
    **dict.fromkeys(("encoder_attention_heads", "decoder_attention_heads"), 2),
    **dict.fromkeys(("d_model", "encoder_ffn_dim", "decoder_ffn_dim"), 16),
    "init_std": 0.5,
    "decoder_start_token_id": 3,
}
_OWN_SIZES = {
    "bart": _SEQ2SEQ_SIZES,
    "t5": {"d_kv": 8, "d_ff": 16, "num_decoder_layers": 1, "decoder_start_token_id": 0},
    "xlnet": {"d_model": 16, "n_head": 2, "d_inner": 16},
    "convbert": {"embedding_size": 16},
    "llama": {"num_key_value_heads": 2},
    "gpt2": {"tie_word_embeddings": False},
}
_CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{% if message.role == 'system' %}{{ raise_exception('no system role') }}{% endif %}"
    "{{ message.role }}: {{ message.content }} {% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def vocabulary():
    pieces = [*string.ascii_lowercase, *(f"##{letter}" for letter in string.ascii_lowercase)]
    tokens = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_WORDS.split(), *pieces, *".,:?"]
    return {token: index for index, token in enumerate(dict.fromkeys(tokens))}


def tokenizer(framed=True, typed=False, limit=POSITIONS, **settings):
    """A WordPiece tokenizer. A framed one adds [CLS] and [SEP]; a decoder's adds nothing."""
    core = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary(), unk_token="[UNK]"))
    core.normalizer = tokenizers.normalizers.BertNormalizer()
    core.pre_tokenizer = tokenizers.pre_tokenizers.BertPreTokenizer()
    core.decoder = tokenizers.decoders.WordPiece()
    if framed:
        core.post_processor = tokenizers.processors.BertProcessing(("[SEP]", 3), ("[CLS]", 2))
    special = {
        f"{name}_token": f"[{name.upper()}]" for name in ("pad", "unk", "cls", "sep", "mask")
    }
    names = ["input_ids", "attention_mask", *(["token_type_ids"] if typed else [])]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core,
        model_input_names=names,
        model_max_length=limit,
        **special,
        **settings,
    )


def save(model_class, config, *processors):
    folder = mkdtemp(dir=_SCRATCH.name)
    torch.manual_seed(0)
    for part in (model_class(config), *processors):
        part.save_pretrained(folder)
    return folder


def sizes(**others):
    return {**_SIZES, **others}


def text_sizes(**others):
    ids = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 3}
    return sizes(vocab_size=len(vocabulary()), max_position_embeddings=POSITIONS, **ids) | others


def text_model(architecture, words=None, **settings):
    """The folder of a text model. `words` is its tokenizer, if not the usual one."""
    model_class = getattr(transformers, architecture)
    family = model_class.config_class.model_type
    chosen = text_sizes(**_OWN_SIZES.get(family, {})) | settings
    if family in ("xlnet", "t5", "mamba"):
        del chosen["max_position_embeddings"]
    if words is None and family in ("gpt2", "llama", "mamba"):
        words = tokenizer(framed=False, chat_template=_CHAT_TEMPLATE if family == "llama" else None)
    words = words or tokenizer(typed=family == "bert")
    return save(model_class, model_class.config_class(**chosen), words)


def vision_model(architecture, processor=None, **settings):
    model_class = getattr(transformers, architecture)
    config = model_class.config_class(**sizes(image_size=32, patch_size=16) | settings)
    return save(model_class, config, processor or image_processor())


def image_processor(family="ViT", **settings):
    settings = settings or {"size": {"height": 32, "width": 32}}
    name = f"{family}ImageProcessor"
    return (getattr(transformers, f"{name}Pil", None) or getattr(transformers, name))(**settings)


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@cache
def pipeline(task, folder):
    return transformers.pipeline(task, str(folder), device="cpu")


def example_handler(name):
    return HandlerFile(Path(__file__).parents[2] / "handlers" / f"{name}.py")()


def picture(width=40, height=30, mode="RGB", kind="PNG"):
    from PIL import Image  # The GPU suite uses this module where Pillow is not installed.

    noise = np.random.default_rng(width).integers(0, 256, (height, width, 3), np.uint8)
    file = io.BytesIO()
    Image.fromarray(noise).convert(mode).save(file, kind)
    return file.getvalue()


def opened(content):
    from PIL import Image

    return Image.open(io.BytesIO(content))


def wav(frames, rate=16_000, width=2, channels=1):
    content = io.BytesIO()
    with wave.open(content, "wb") as file:
        file.setparams((channels, width, rate, 0, "NONE", ""))
        file.writeframes(frames)
    return content.getvalue()


def close_to(expected):
    """A copy of `expected` whose floats compare equal within rounding."""
    if isinstance(expected, dict):
        return {key: close_to(value) for key, value in expected.items()}
    if isinstance(expected, (list, tuple)):
        return [close_to(value) for value in expected]
    if hasattr(expected, "tolist"):
        return close_to(expected.tolist())
    return pytest.approx(expected, rel=1e-3, abs=2e-5) if isinstance(expected, float) else expected


def refusal(client, item, **parameters):
    """The message of the 400 that this item must get."""
    with pytest.raises(RequestError) as caught:
        client.predict([item], **parameters)
    assert caught.value.status == 400, caught.value
    return str(caught.value)


def record_passes(module):
    """A list that grows by the number of rows in each pass through `module`."""
    rows = []

    def note(_, __, inputs):
        rows.append(len(inputs.get("input_ids", inputs.get("pixel_values"))))

    module.register_forward_pre_hook(note, with_kwargs=True)
    return rows


def add_custom_generate(folder):
    """Returns the file that appears if the code is run."""
    code, mark = Path(folder, "custom_generate", "generate.py"), Path(folder, "ran")
    code.parent.mkdir(parents=True)
    code.write_text(
        f"import transformers\nopen({str(mark)!r}, 'w').close()\n"
        "def generate(model, *arguments, **keywords):\n"
        "    return transformers.GenerationMixin.generate(model, *arguments, **keywords)\n"
    )
    return mark


def drop_weights(folder, prefix):
    path = Path(folder, "model.safetensors")
    weights = load(path.read_bytes())
    kept = {name: weight for name, weight in weights.items() if not name.startswith(prefix)}
    assert len(kept) < len(weights)
    path.unlink()  # Another model may have it mapped.
    save_file(kept, path, {"format": "pt"})

"""One built-in server with an embedder, a reranker, a chat model and Whisper, and its clients."""

import shutil

import openai
import pytest
import yaml
from check.samples import archive
from huggingface_hub import snapshot_download
from sentence_transformers import CrossEncoder, SentenceTransformer

from support.huggingface_models import text_model, tokenizer
from support.servers import serve

KEY = "the-key"
CHAT_TEMPLATE = (
    "{% for tool in tools or [] %}tool: {{ tool.function.name }} {% endfor %}"
    "{% for message in messages %}{{ message.role }}: {{ message.content or '' }} "
    "{% for call in message.tool_calls or [] %}call: {{ call.function.name }} {% endfor %}"
    "{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)
CHAT_POSITIONS = 256
HANDLERS = {
    "embedder": "Embedder",
    "reranker": "Reranker",
    "chat": "TextGenerator",
    "whisper": "AnyPipeline",
}
# Whisper would write hundreds of tokens for a sound that is not speech.
OPTIONS = {"whisper": {"parameters": {"generate_kwargs": {"max_new_tokens": 24, "num_beams": 1}}}}


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """Each model's folder, by its name on the server. Only Whisper is trained."""
    store = tmp_path_factory.mktemp("store")
    folders = {name: store / name for name in HANDLERS}

    prompts = {"query": "who was ", "document": "the film: "}
    embedder = SentenceTransformer(text_model("BertModel"), prompts=prompts, device="cpu")
    embedder.save(str(folders["embedder"]), create_model_card=False)

    scorer = text_model("BertForSequenceClassification", num_labels=1)
    CrossEncoder(scorer, device="cpu").save(str(folders["reranker"]), create_model_card=False)

    words = tokenizer(framed=False, limit=CHAT_POSITIONS, chat_template=CHAT_TEMPLATE)
    chat = text_model("LlamaForCausalLM", words, max_position_embeddings=CHAT_POSITIONS)
    shutil.copytree(chat, folders["chat"])

    patterns = ["*.json", "*.txt", "*.safetensors"]
    whisper = snapshot_download("openai/whisper-tiny", allow_patterns=patterns)
    shutil.copytree(whisper, folders["whisper"])

    for name, base in HANDLERS.items():
        handler = f"import surehand\n\nclass Model(surehand.{base}): ...\n"
        config = yaml.safe_dump({"handler": OPTIONS.get(name, {})})
        archive(folders[name], handler=handler, yaml=config)
    return folders


@pytest.fixture(scope="session")
def server(folders):
    """It has an API key, which `server.http` sends."""
    with serve(folders["chat"].parent, env={"SUREHAND_API_KEY": KEY}) as server:
        server.key = KEY
        server.http.headers["authorization"] = f"Bearer {KEY}"
        server.wait_for(lambda: server.log.count("Serving ") == len(folders), "every model to load")
        yield server


@pytest.fixture(scope="session")
def client(server):
    with openai.OpenAI(base_url=f"{server.url}/v1", api_key=KEY, max_retries=0) as client:
        yield client

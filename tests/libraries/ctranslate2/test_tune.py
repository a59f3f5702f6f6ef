import re

from support.huggingface_models import text_model, tokenizer
from support.servers import surehand


def test_tune_judges_the_tokens_that_int8_changes(tmp_path):
    words = tokenizer(framed=False, eos_token="[SEP]", bos_token="[CLS]")
    model = text_model("LlamaForCausalLM", words, initializer_range=0.1, tie_word_embeddings=False)
    (tmp_path / "in.txt").write_text("\n".join(f"a {each} film" for each in "abcdefghijklmnop"))
    files = ("--samples", tmp_path / "in.txt", "--out", tmp_path / "out.yaml")
    fixed = ("--set", "workers=1", "--set", "runtime=ctranslate2", "--set", "precision=int8")
    result = surehand("tune", model, *files, *fixed, "--time", "300")  # Loads can be slow.
    assert result.returncode == 0, result.stdout
    assert re.search(r"Kept ctranslate2 int8: .* held-out tokens", result.stdout), result.stdout
    assert "runtime: ctranslate2" in (tmp_path / "out.yaml").read_text()

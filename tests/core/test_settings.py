import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from support.strategies import json_values
from surehand.core.errors import SetupError
from surehand.core.model_config import ModelConfig, parse_model_config
from surehand.core.settings import SETTING_NAMES, Settings, check_settings
from surehand.torchserve_files.generator.model_keys import model_config_text, with_torchserve_keys

CLEAN = "surehand:\n  max_batch_size: 8\n  timeout: 90\nhandler:\n  greeting: héllo\n"


def parse(content):
    return parse_model_config(content if isinstance(content, bytes) else content.encode(), "f.yaml")


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        "---\n# a note\n" + CLEAN.replace("  ", "    ").replace(": 8", " :   '8'  # eight"),
        CLEAN.replace("surehand", "SureHand").replace("max_batch_size", "Max-Batch-Size"),
        CLEAN.replace("90", "1.5 min"),
        CLEAN.replace("90", "9e1"),
    ],
)
def test_a_config_as_people_write_it_reads_like_the_clean_one(content):
    assert parse(content) == ModelConfig(
        {"max_batch_size": 8, "timeout": 90}, {"greeting": "héllo"}
    )


@pytest.mark.parametrize("content", ["", "# nothing\n", "surehand:\nhandler:\n"])
def test_an_empty_config_is_the_defaults(content):
    assert parse(content).settings == Settings()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (
            "surehand: {max_batchsize: 8}",
            'unknown setting "max_batchsize". Did you mean "max_batch_size"?',
        ),
        ("surehand: {workers: two}", "workers must be a whole number of 1 or more, not 'two'."),
        ("surehand: {workers: true}", "workers must be a whole number"),
        ("surehand: {timeout: .nan}", "timeout must be a number of seconds"),
        ("surehand: {device: gpu}", "device must be auto, cpu, cuda, cuda:N or mps"),
        ("surehand: {precision: int4}", "precision must be"),
        ("surehand: {agreement: 0.995}", "agreement must be a percentage such as 99.5"),
        ("surehand: {agreement: 101%}", "agreement must be a percentage"),
        ("max_batch_size: 8", 'Indent it under "surehand:"'),
        ("surhand: {}", 'Did you mean "surehand"?'),
        (
            "surehand:\n  workers: 1\n  workers: 2",
            'line 3: not valid YAML: "workers" is given twice',
        ),
        ("surehand:\n\tworkers: 1", "Indent with spaces"),
        ("surehand:\n  workers:\xa01\n  threads: 1", "no-break space"),
        ("surehand:\n  workers:1", "with a space after the colon"),
        ("handler: {day: 2024-13-45}", "Quote the value"),
        ("handler: !!python/object/apply:os.getpid []", "not valid YAML"),
        (CLEAN.encode("latin-1"), "Save it as UTF-8"),
        pytest.param("[" * 5000, "nested too deeply", id="deep"),
        pytest.param("#" * 1_000_001, "is over 1,000,000 bytes", id="large"),
    ],
)
def test_a_mistake_is_named_with_its_cure(content, message):
    with pytest.raises(SetupError) as refusal:
        parse(content)
    assert str(refusal.value).startswith("f.yaml")
    assert message in str(refusal.value)


def test_torchserves_worker_count_stands_in_for_the_setting():
    assert parse("minWorkers: 3").settings.workers == 3
    assert parse("minWorkers: 3\nsurehand: {workers: 2}").settings.workers == 2


def test_torchserves_numbers_reach_it_as_numbers_or_are_refused():
    assert with_torchserve_keys(parse("batchSize: '8'")).torchserve["batchSize"] == 8
    with pytest.raises(SetupError, match="batchSize must be a whole number"):
        with_torchserve_keys(parse("batchSize: many"))


def test_chunk_timeout_is_at_most_timeout():
    assert (Settings().chunk_timeout, Settings(timeout=5).chunk_timeout) == (120, 5)


def test_an_unknown_variable_warns_and_an_ill_typed_one_is_an_error(monkeypatch, caplog):
    monkeypatch.setenv("SUREHAND_DEMO_PREDICTOR_PORT", "tcp://127.0.0.1:80")
    monkeypatch.setenv("SUREHAND_MAX_BODY_BYTES", "2 MiB")
    assert ModelConfig().with_environment().chosen == {"max_body_bytes": 2 * 2**20}
    assert "Ignoring SUREHAND_DEMO_PREDICTOR_PORT" in caplog.text
    monkeypatch.setenv("SUREHAND_WORKERS", "0")
    with pytest.raises(SetupError, match="SUREHAND_WORKERS: workers must be"):
        ModelConfig().with_environment()


def test_assignments_set_settings_and_options():
    config = ModelConfig().with_assignments(
        ["workers=1", " workers = 2", "handler.labels=[a, b]", "handler.top=0.5"]
    )
    assert config == ModelConfig({"workers": 2}, {"labels": ["a", "b"], "top": 0.5})
    with pytest.raises(SetupError, match="takes key=value"):
        config.with_assignments(["workers"])


@given(
    st.sampled_from(SETTING_NAMES),
    json_values | st.floats() | st.from_regex(r"[\d._e+-]{1,6} ?(s|MB)?"),
)
@example("timeout", "1.5s")
def test_any_value_is_refused_or_read_the_same_way_twice(name, value):
    try:
        checked = check_settings({name: value}, "test")
    except SetupError as error:
        checked = str(error)
    if isinstance(checked, str):
        assert checked.startswith(f"test: {name} must be")
    else:
        assert parse(model_config_text(ModelConfig(checked))).chosen == checked


@given(st.binary(max_size=40) | st.text("surehand: {}[]&*!?|>-<\n\t'\"#%1", max_size=40))
def test_any_file_is_a_config_or_a_plain_error(content):
    try:
        outcome = parse(content).settings
    except SetupError as error:
        outcome = str(error)
    assert isinstance(outcome, Settings) or outcome.startswith("f.yaml")


@given(st.dictionaries(st.text(max_size=8), json_values, max_size=3))
def test_options_stay_what_they_were_through_the_packed_yaml(options):
    assert parse(model_config_text(ModelConfig(options=options))).options == options


@pytest.mark.parametrize("text", ["no", "query: ", "1.10", "#news", "01234", "", "[unclosed"])
def test_an_option_on_the_command_line_stays_the_text_that_was_typed(text):
    assert ModelConfig().with_assignments([f"handler.a={text}"]).options == {"a": text}


def test_a_packed_config_leaves_the_worker_count_to_kserve_and_keeps_max_workers():
    packed = parse(model_config_text(with_torchserve_keys(parse("maxWorkers: 4"))))
    assert packed.settings.workers is None
    assert (packed.torchserve["minWorkers"], packed.torchserve["maxWorkers"]) == (1, 4)


def test_a_misspelt_setting_at_the_top_level_is_not_taken_for_torchserves():
    with pytest.raises(SetupError, match="max_batch_size"):
        parse("max_batchsize: 8")

"""The tables of names equal what the installed TorchServe reads, in both directions."""

import re
from pathlib import Path

import pytest
import ts
from check.samples import javap

from surehand.torchserve_files import keys
from surehand.torchserve_files.defaults import BUILT_IN_HANDLERS

PACKAGE = Path(ts.__file__).parent
CLASSES = (
    *("util.ConfigManager", "wlm.Model", "wlm.ModelManager", "ModelServer"),
    *("archive.model.ModelConfig", "archive.model.ModelConfig$TorchRun"),
    *("archive.model.ModelConfig$DeviceType", "archive.model.ModelConfig$ParallelType"),
    "servingsdk.snapshot.Snapshot",
)


@pytest.fixture(scope="module")
def code():
    return dict(zip(CLASSES, javap(*CLASSES).split("Compiled from ")[1:], strict=True))


def method(text, name):
    return "".join(part for part in text.split("\n\n") if f" {name}(" in part.partition("\n")[0])


def strings(text):
    return re.findall(r"// String (.+)", text)


def constants(text):
    return dict(re.findall(r'static final java.lang.String (\w+) = "(.*)";', text))


def test_the_properties(code):
    manager = code["util.ConfigManager"]
    not_keys = re.compile(r"DEFAULT_\w+|\w+_LOGGER|METRIC_FORMAT_\w+")
    declared = {key for name, key in constants(manager).items() if not not_keys.fullmatch(name)}
    launcher = re.findall(r'props\.get\("(\w+)"', (PACKAGE / "model_server.py").read_text())
    assert set(keys.LAUNCHER_KEYS) == set(launcher)
    assert "tsConfigFile" in strings(manager)  # It puts this into its own snapshots.
    assert set(keys.PROPERTIES) == {*declared, *launcher, "tsConfigFile"}


def test_the_variables_that_override_properties(code):
    declared = constants(code["util.ConfigManager"])
    ours = {keys.variable_for(key): key for key in keys.PROPERTIES if keys.variable_for(key)}
    assert ours == {name: key for name, key in declared.items() if name.startswith("TS_")}


@pytest.mark.parametrize(
    ("readers", "kinds"),
    [
        ("getIntProperty|Integer.parseInt", (keys.INT, keys.RARELY_READ_INT, keys.PORT)),
        ("getLongProperty", (keys.LONG,)),
        ("Boolean.parseBoolean", (keys.BOOL,)),
    ],
)
def test_the_types_of_properties(code, readers, kinds):
    """A key's type is that of the getters that name it."""
    found = set()
    for getter in code["util.ConfigManager"].split("\n\n"):
        if re.search(readers, getter) and "ConfigManager(" not in getter.partition("\n")[0]:
            found |= set(strings(getter)) & set(keys.PROPERTIES)
    found -= {"ipex_gpu_enable"}  # The worker reads it too, and more strictly.
    parsed_elsewhere = {"async_logging", "enable_envvars_config", "use_env_allowed_urls"}
    assert (
        found == {key for key, kind in keys.PROPERTIES.items() if kind in kinds} - parsed_elsewhere
    )


@pytest.mark.parametrize(
    ("name", "table"),
    [("ModelConfig", keys.YAML_KEYS), ("ModelConfig$TorchRun", keys.TORCHRUN_KEYS)],
)
def test_the_yaml_keys_and_their_types(code, name, table):
    switch = method(code[f"archive.model.{name}"], "lambda$build$0")
    names = re.findall(r"// String (\S+)\n.*String.equals", switch)
    classes = re.findall(r"instanceof .*/(\w+)", switch)
    types = {"Integer": int, "Boolean": bool, "String": str, "List": list, "Map": dict}
    ours = {key: str if isinstance(kind, tuple) else kind for key, kind in table.items()}
    assert ours == {key: types[each] for key, each in zip(names, classes, strict=True)}


@pytest.mark.parametrize("key", ["deviceType", "parallelType"])
def test_the_choices_in_yaml(code, key):
    enum = code[f"archive.model.ModelConfig${key[0].upper()}{key[1:]}"].partition("static {}")[2]
    assert set(keys.YAML_KEYS[key]) == {each for each in strings(enum) if each.islower()}


def test_the_fields_of_a_snapshot(code):
    read = method(code["wlm.Model"], "setModelState")
    read += method(code["wlm.ModelManager"], "registerAndUpdateModel")
    assert set(keys.SNAPSHOT_FIELDS) == {each for each in strings(read) if " " not in each}
    top = re.findall(r"private .* (\w+);", code["servingsdk.snapshot.Snapshot"])
    assert set(keys.SNAPSHOT_TOP) == set(top)


def test_the_fields_of_models(code):
    callers = code["wlm.ModelManager"] + code["ModelServer"]
    looked_up = re.findall(
        r"// String (\w+)\n(?:(?!.*// String).*\n){1,4}?.*getJson\w+Value", callers
    )
    assert set(keys.MODELS_FIELDS) == set(looked_up)


def test_envelopes_and_built_in_handlers():
    handlers = PACKAGE / "torch_handler"
    envelopes = {file.stem for file in handlers.glob("request_envelope/*.py")}
    assert set(keys.ENVELOPE.pattern.strip("|").split("|")) == envelopes - {"__init__", "base"}
    assert set(BUILT_IN_HANDLERS) == {f.stem for f in handlers.glob("*.py")} - {
        "__init__",
        "contractions",
    }

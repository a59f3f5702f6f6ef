"""The commands and flags, as `--help` shows them, and what `surehand check` reports."""

import json
import re
import zipfile

from support.projects import write_tree
from support.servers import at_once, surehand

from . import about, json_facts


def command_facts():
    top = _help()
    commands = [entry.split()[0] for entry in _entries(top, "Commands")]
    for command, text in [("", top), *zip(commands, at_once(_help, commands))]:
        yield from about(f"surehand {command}".strip(), _usage_facts(text))


def _help(*command):
    result = surehand(*command, "--help")
    assert result.returncode == 0, result.stdout
    return result.stdout


def _entries(text, heading):
    """The entries under one heading of a help text. Their later lines are indented further."""
    section = re.search(rf"(?m)^{heading}:\n((?:  .*\n)+)", text)
    return re.findall(r"(?m)^  (\S.*(?:\n   .*)*)", section[1]) if section else []


def _usage_facts(text):
    required = []
    arguments = _entries(text, "Arguments")
    for position, entry in enumerate([*arguments, *_entries(text, "Options")], 1):
        head, whole = re.split(r"\s{2,}", entry)[0], " ".join(entry.split())
        if position <= len(arguments):
            names = [f"argument {position}"]
            yield f"{names[0]} is {head.split()[0]}"
        else:
            flags, _, value = re.sub(r"(, | / )", "/", head).partition(" ")
            names = flags.split("/")
            yield from (f"{name} takes {'a' if value else 'no'} value" for name in names)
            if choices := re.fullmatch(r"[<\[](.+\|.+)[>\]]", value):
                yield from (f"{names[0]} may be {each}" for each in choices[1].split("|"))
        notes = re.search(r"\[([^\[\]]*)\]$", whole)
        notes = notes[1].split("; ") if notes else []
        if "required" in notes:
            required.append(names[0])
        default = [note for note in notes if note.startswith("default: ")] or ["default: unset"]
        limits = [note for note in notes if re.search("[<>]=?x|x[<>]", note)]
        yield from (f"{names[0]} has {note}" for note in default + limits)
    yield f"requires ({', '.join(required)})"


def classic_archive(path, handler=None, yaml="minWorkers: 1\nmaxWorkers: 1", files=(), **declared):
    model = {"modelName": path.stem, "modelVersion": "1.0", "handler": "handler.py"}
    model.update(configFile="model-config.yaml", **declared)
    members = {
        "MAR-INF/MANIFEST.json": json.dumps({"runtime": "python", "model": model}),
        "handler.py": handler or ANSWERS_ALL,
        "model-config.yaml": yaml,
        **dict(files),
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)


ANSWERS_ALL = "def handle(data, context):\n    return data and [{'label': 'ok'} for _ in data]\n"
ANSWERS_FIRST = "def handle(data, context):\n    return [data[0]['body']]\n"
SNAPSHOT = {"name": "s", "modelCount": 2, "models": {"m": {"1.0": {"marName": "m.mar"}}}}
# The config.properties of each case. Beside it lies a store with one sound archive, m.mar.
CONFIGS = {
    "sound": "load_models=all",
    "byte order mark": "\ufeffload_models=all",
    "bad escape": "keystore=C:\\users",
    "faulty values": "debug='true'\nasync_logging=yes\nio_ratio=$$NOT_SET$$\nbatchsize=8",
    "repeated key": "io_ratio=5\nio_ratio=6",
    "faulty loads": "load_models=m.mar,m.mar,gone.mar",
    "wrong name": 'load_models=all\nmodels={"x": {"1.0": {"minWorkers": 1}}}',
    "long JSON": 'load_models=all\nmodels={\n"m": {"1.0": {"minWorkers": 1}}\n}',
    "broken JSON": 'load_models=all\nmodels={"m": ',
    "faulty snapshot": f"model_snapshot={json.dumps(SNAPSHOT)}",
    "faulty listeners": "management_address=http://0.0.0.0:8081\ndisable_token_authorization=true\n"
    "grpc_inference_port=8081",
    "in a pod": "model_store=/mnt/models/model-store\nload_models=all",
    "preload": "preload_model=true\nload_models=m.mar",
}
# The archives of one more store, each with its own fault.
FAULTY_ARCHIVES = {
    "no_file": {"serializedFile": "model.pt"},
    "no_python": {"handler": "def handle(:"},
    "no_module": {"handler": f"import my_helpers\n{ANSWERS_ALL}"},
    "flat": {"handler": f"from text.clean import x\n{ANSWERS_ALL}", "files": {"clean.py": ""}},
    "clash": {"files": {"tokenize.py": "", ".env": "DB_PASSWORD=x"}},
    "first": {"handler": ANSWERS_FIRST, "yaml": "minWorkers: 1\nmaxWorkers: 1\nbatchSize: 8"},
    "no_workers": {"yaml": "batchSize: 1"},
    "many_workers": {"yaml": "minWorkers: 1000000\nmaxWorkers: 1000000"},
    "sequences": {"yaml": "minWorkers: 1\nmaxWorkers: 1\nsequenceBatching: true"},
}


def check_facts(folder):
    paths = {}
    for case, text in CONFIGS.items():
        classic_archive(folder / case / "model-store/m.mar")
        paths[case] = write_tree(folder / case, {"config.properties": text}) / "config.properties"
    for name, fault in FAULTY_ARCHIVES.items():
        classic_archive(folder / f"faulty/model-store/{name}.mar", **fault)
    old_snapshot = "tsConfigFile=x\nversion=0.12.0\n" + CONFIGS["faulty snapshot"]
    files = {
        "faulty/config.properties": "load_models=all\nservice_envelope=kserve",
        "faulty/logs/config/20240101000000000-shutdown.cfg": old_snapshot,
        "model-config.yaml": "",
        "cut.mar": "PK",
    }
    write_tree(folder, files)
    paths["faulty archives"] = folder / "faulty/config.properties"
    paths["empty YAML"], paths["cut archive"] = folder / "model-config.yaml", folder / "cut.mar"
    for case, path in paths.items():
        status, report = check(path)
        yield f"{case}: exit status {status}"
        yield from (f"{case}: {each['severity']} {each['code']}" for each in report["findings"])
        yield from about("JSON", json_facts(report))
    status, report = check(paths["byte order mark"], "--fix")
    yield f"--fix: exit status {status}"
    yield from about("--fix", json_facts(report["fixed"], stable=["code"], path="$.fixed"))
    yield f"no such path: exit status {surehand('check', folder / 'nothing').returncode}"


def check(path, *flags):
    result = surehand("check", path, "--format", "json", *flags)
    assert result.returncode in (0, 1), result.stdout
    return result.returncode, json.loads(result.stdout)

"""Rules for names in the config that match no archive or no manifest."""

from __future__ import annotations

from surehand.check import edits
from surehand.check.context import LintContext
from surehand.check.findings import Finding, Fix
from surehand.check.redaction import masked, shown
from surehand.check.rules.registry import Findings, all_models_rule, config_rule, model_rule
from surehand.check.rules.values import without_strays
from surehand.torchserve_files import startup
from surehand.torchserve_files.archive import Archive
from surehand.torchserve_files.layout import stores_named
from surehand.torchserve_files.location import Node
from surehand.torchserve_files.properties import VARIABLE, Config
from surehand.torchserve_files.startup import LoadRequest, RegisteredModel
from surehand.torchserve_files.store import AMBIGUOUS_ENDINGS, Store

_MAX_LISTED = 5


def _listed(names: list[str]) -> str:
    text = ", ".join(map(shown, names[:_MAX_LISTED]))
    return f"{text}, ..." if len(names) > _MAX_LISTED else text


@config_rule
def missing_store(config: Config, context: LintContext) -> Findings:
    """A missing store is only a warning, since it may exist on the machine that serves."""
    stated, path = config.text("model_store").strip(), config.source.path
    if context.store or not (stated and path) or config.is_for_kserve:
        return
    if not VARIABLE.search(stated):
        tried = dict.fromkeys(masked(str(each.absolute())) for each in stores_named(stated, path))
        yield Finding(
            "missing-archive",
            config.in_effect["model_store"].place,
            f"there is no folder {' or '.join(tried)}",
            "TorchServe finds no archive, unless the folder is there on the machine that serves",
            "correct model_store, or add --model-store DIR to check against a copy",
        )


@config_rule
def missing_archives(config: Config, context: LintContext) -> Findings:
    listing = config.in_effect.get("load_models")
    if listing and without_strays(listing)[2] and "model_snapshot" not in config.in_effect:
        return  # The stray text is the cause, and has its own finding.
    # TorchServe's own examples write "standalone" for no model.
    loads = [load for load in context.loads if load.is_local and load.url != "standalone"]
    missing = [load for load in loads if not load.archive]
    for load in missing if context.store else ():
        assert context.store
        meant = _meant_archive(load, context.store, context.loads, len(missing) == 1)
        help, fix = f"it holds {_listed(context.store.load_all_names) or 'no archive'}", None
        if meant:
            text = edits.as_json(meant.path.name)
            help = f"write {shown(meant.path.name)}, or pack the model as {shown(load.url)}"
            summary = f"replaced {shown(load.url)} with {shown(meant.path.name)}"
            fix = Fix(
                summary, load.place, text if load.in_snapshot else text[1:-1].replace("\\\\", "\\")
            )
        yield Finding(
            "missing-archive",
            load.place,
            f"there is no {shown(load.url)} in {context.store.path}",
            "TorchServe stops with an InvalidSnapshotException"
            if load.in_snapshot
            else "TorchServe starts without this model, and reports itself healthy",
            help,
            fix,
            is_error=True,
            is_fatal=bool(load.in_snapshot),
        )


def _meant_archive(
    load: LoadRequest, store: Store, loads: list[LoadRequest], is_alone: bool
) -> Archive | None:
    """The archive that a wrong name must have meant, or None unless exactly one fits."""
    taken = {each.archive for each in loads}
    free = [each for each in store.archives() if each not in taken and not each.damage]
    stem = load.url.strip().lower().removesuffix(".mar")
    alike = [
        each
        for each in free
        if each.name == load.alias
        or stem in (each.name.lower(), each.path.name.lower().removesuffix(".mar"))
    ]
    candidates = alike or (free if is_alone else [])
    return candidates[0] if len(candidates) == 1 and "," not in candidates[0].path.name else None


@config_rule
def unused_archives(config: Config, context: LintContext) -> Findings:
    loaded = [load.archive.path for load in context.loads if load.archive]
    # An archive that a wrong name or broken JSON was meant for has a finding already.
    if not (context.store and config.lists_models and 0 < len(loaded) == len(context.loads)):
        return
    key = "model_snapshot" if "model_snapshot" in config.in_effect else "load_models"
    for path in sorted(set(context.store.paths()) - set(loaded)):
        if not path.name.endswith(AMBIGUOUS_ENDINGS):
            yield Finding(
                "unused-archive",
                config.in_effect[key].key,
                f"{shown(path.name)} is in {context.store.path}, but {key} does not load it",
                "TorchServe starts without this model",
                f"add it to {key}, or take it out of the store",
            )


@config_rule
def spaced_alias(_: Config, context: LintContext) -> Findings:
    for load in context.loads:
        if not load.in_snapshot and load.alias != load.alias.strip():
            message = f"the name {shown(load.alias)} in load_models has a space in it"
            effect = "TorchServe registers the model under that name, space and all"
            yield Finding("stray-text", load.place, message, effect, "remove it", is_error=True)


@config_rule
def unknown_models(config: Config, context: LintContext) -> Findings:
    """Report `models` entries that match no model, the usual cause of a worker for each CPU."""
    table = config.root("models")
    if not table or "model_snapshot" in config.in_effect:
        return
    if not context.store or not all(load.name for load in context.loads):
        yield from _unlike_their_files(table, context)
        return
    entries = {(name, version): node for name, version, node in startup.versions_in(table)}
    loaded = {(model.name, model.version) for model in context.models}
    unread = {load.alias for load in context.loads if not load.archive}
    strays = [key for key in entries if key not in loaded and key[0] not in unread]
    bare = [model for model in context.models if (model.name, model.version) not in entries]
    for name, version in strays:
        file = entries[name, version].fields.get("marName")
        by_file = [m for m in bare if file and m.load.url == file.value]
        by_name = [m for m in bare if m.name == name]
        candidates = by_file or by_name or (bare if len(strays) == 1 else [])
        meant = candidates[0] if len(candidates) == 1 else None
        yield _unknown_model(table, name, version, meant, bare, config.loads_models)


def _unknown_model(
    table: Node,
    name: str,
    version: str,
    meant: RegisteredModel | None,
    bare: list[RegisteredModel],
    is_sure: bool,
) -> Finding:
    node, kind, wanted, fix = table.fields[name], "name", meant.name if meant else "", None
    message = f"no model that is loaded is named {shown(name)}"
    if meant and meant.name == name:
        node, kind, wanted = node.fields[version], "version", meant.version
        message = f"{shown(name)} is not loaded in version {shown(version)}"
    effect, help = "TorchServe ignores these settings", "remove them, or load the model"
    if meant:
        workers, batch = meant.settings["minWorkers"], meant.settings["batchSize"]
        effect += (
            f": {shown(meant.name)} gets minWorkers {workers.value} ({workers.origin}) "
            f"and batchSize {batch.value}"
        )
        help = f"write {shown(wanted)}, the {kind} that {shown(meant.load.url)} is registered under"
        if is_sure and (kind == "version" or wanted not in table.fields):
            fix = Fix(f"set the {kind} to {shown(wanted)}", node.key, edits.as_json(wanted))
    elif bare:
        help = f"the models without settings are {_listed([model.name for model in bare])}"
    return Finding("unknown-model", node.key, message, effect, help, fix, is_sure and bool(bare))


def _unlike_their_files(table: Node, context: LintContext) -> Findings:
    """Without the manifests, guess from the file names whether the model names are right."""
    names = {load.name for load in context.loads}
    for name, _, node in startup.versions_in(table):
        file = node.fields.get("marName")
        if file and name not in names and not str(file.value).startswith(name):
            yield Finding(
                "unknown-model",
                table.fields[name].key,
                f"{shown(name)} may not be the name in the manifest of {shown(file.value)}",
                "TorchServe looks settings up by that name, and ignores them under any other",
                "add --model-store DIR to find out",
            )


@model_rule
def other_version(model: RegisteredModel, _: LintContext) -> Findings:
    node, written = model.load.in_snapshot, model.load.written_version
    if node and written != model.version:
        yield Finding(
            "unknown-model",
            node.key,
            f"{shown(model.load.url)} has version {shown(model.version)}, not {shown(written)}",
            "TorchServe serves it under the manifest's version",
            f"write {shown(model.version)}",
        )


@all_models_rule
def duplicate_models(models: list[RegisteredModel], context: LintContext) -> Findings:
    first: dict[tuple[str, str], RegisteredModel] = {}
    for model in models:
        twin = first.setdefault((model.name, model.version), model)
        if twin is not model:
            files = _listed([twin.load.url, model.load.url])
            yield Finding(
                "duplicate-model",
                model.load.place,
                f"{shown(model.name)} {shown(model.version)} comes twice: {files}",
                "TorchServe serves whichever it meets first",
                "keep one, or give each its own name or version",
                is_error=context.config.loads_models,
            )

"""Rules for the settings that each model ends up with, after TorchServe's order of precedence."""

from __future__ import annotations

from surehand.check.context import LintContext
from surehand.check.findings import Finding
from surehand.check.redaction import shown
from surehand.check.rules.registry import Findings, all_models_rule, config_rule, model_rule
from surehand.torchserve_files.generator.profiles import size
from surehand.torchserve_files.generator.sizing import memory_needed, worker_bytes
from surehand.torchserve_files.location import Location
from surehand.torchserve_files.properties import Config
from surehand.torchserve_files.startup import RegisteredModel, ResolvedSetting


def _place(model: RegisteredModel, name: str) -> Location:
    return model.settings[name].place or model.load.place


@config_rule
def beside_a_snapshot(config: Config, _: LintContext) -> Findings:
    for key in ("load_models", "models") if "model_snapshot" in config.in_effect else ():
        if config.text(key):
            yield Finding(
                "overridden",
                config.in_effect[key].key,
                f"{key} has no effect beside model_snapshot",
                "TorchServe starts only the snapshot's models, with the snapshot's settings",
                "move what you need into model_snapshot, and remove this",
            )


@all_models_rule
def overridden(models: list[RegisteredModel], _: LintContext) -> Findings:
    in_use = {setting.place for model in models for setting in model.settings.values()}
    for model in models:
        for name, winner in model.settings.items():
            for loser in winner.overrides:
                if loser.place and _is_unexpected(model, name, loser, loser.place in in_use):
                    key = loser.place.text.strip("\"'")
                    yield Finding(
                        "overridden",
                        loser.place,
                        f"{key} does not reach {shown(model.name)}",
                        f"TorchServe gives it {name} {winner.value} ({winner.origin})",
                        f"remove it, or change {name} in {winner.origin}, which wins"
                        if winner.place
                        else f"set {name} in {winner.origin.rpartition(' ')[2]}",
                    )


def _is_unexpected(
    model: RegisteredModel, name: str, loser: ResolvedSetting, reaches_others: bool
) -> bool:
    winner = model.settings[name]
    if loser.value == winner.value:
        return False
    if loser.is_server_wide:  # Overriding it is normal, unless no model uses it or a default wins.
        return not winner.place or not (reaches_others or name in ("maxWorkers", "jobQueueSize"))
    # The values in `pack`'s YAML are only fallbacks, so overriding them is normal.
    return loser.origin == "models" or not (model.load.archive and model.load.archive.is_packed)


@model_rule
def worker_count(model: RegisteredModel, context: LintContext) -> Findings:
    least, most = model.settings["minWorkers"], model.settings["maxWorkers"]
    name, place = shown(model.name), _place(model, "minWorkers")
    if "models" in context.config.continuation_lines:
        return  # The count may be in the JSON that could not be read.
    if least.origin.startswith("one for each"):
        yield Finding(
            "worker-count",
            place,
            f"nothing says how many workers {name} gets",
            f"TorchServe starts {least.origin}, {least.value} here, and each loads the model",
            "set minWorkers and maxWorkers in model-config.yaml or in models",
        )
    elif least.place and least.number <= 0:
        effect = "TorchServe starts none, and answers 503 until it is scaled"
        yield Finding("worker-count", place, f"{name} has no workers", effect, "make it 1 or more")
    elif least.place and most.place and isinstance(most.value, int) and least.number > most.value:
        message = f"{name} has minWorkers {least.value} and maxWorkers {most.value}"
        effect = f"TorchServe starts {least.value}, whatever maxWorkers says"
        yield Finding("worker-count", place, message, effect, "make the two equal")


@model_rule
def too_small(model: RegisteredModel, _: LintContext) -> Findings:
    """TorchServe takes a zero literally, both in a snapshot and in a server-wide default."""
    for name in ("batchSize", "responseTimeout", "startupTimeout", "jobQueueSize"):
        setting = model.settings[name]
        if setting.number <= 0:
            message = f"{name} is {setting.value}"
            effect = "TorchServe takes it literally, not as the default or as no limit"
            yield Finding("bad-value", _place(model, name), message, effect, "make it 1 or more")


@all_models_rule
def memory(models: list[RegisteredModel], context: LintContext) -> Findings:
    total, there_is = memory_needed(list(map(_workers_and_size, models))), context.machine.memory
    if models and total > there_is:
        model = max(models, key=lambda each: memory_needed([_workers_and_size(each)]))
        workers, unpacked = _workers_and_size(model)
        yield Finding(
            "memory",
            _place(model, "minWorkers"),
            f"{shown(model.name)} may need {workers} x {size(worker_bytes(unpacked))}, "
            f"and TorchServe in all {size(total)}",
            f"each worker has its own Python and may hold the model's {size(unpacked)} twice, "
            f"and this machine has {size(there_is)}",
            "use fewer workers, or a larger machine",
        )


def _workers_and_size(model: RegisteredModel) -> tuple[int, int]:
    archive = model.load.archive
    return max(0, model.settings["minWorkers"].number), archive.members.total_size if archive else 0

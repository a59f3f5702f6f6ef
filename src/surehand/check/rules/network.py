"""Rules for who can reach each port, and for what KServe's TorchServe wrapper needs."""

from __future__ import annotations

import json
from itertools import combinations

from surehand.check.context import LintContext
from surehand.check.findings import Finding
from surehand.check.listeners import listeners_of
from surehand.check.rules.json_shape import on_one_line
from surehand.check.rules.registry import Findings, config_rule
from surehand.torchserve_files.location import LINE_END
from surehand.torchserve_files.properties import Config


@config_rule
def port_clashes(config: Config, _: LintContext) -> Findings:
    for (first, one), (second, other) in combinations(listeners_of(config).items(), 2):
        is_shared = (first, second) == ("inference", "management") and one.host == other.host
        place = other.place or one.place
        if place and one.overlaps(other) and not is_shared:
            yield Finding(
                "port-clash",
                place,
                f"{first} and {second} both listen on port {one.port}",
                'TorchServe stops with "Address already in use"',
                "give each a port of its own",
                is_fatal=True,
            )


@config_rule
def open_management(config: Config, _: LintContext) -> Findings:
    listeners = listeners_of(config)
    inference, remedy = listeners.get("inference"), "http://127.0.0.1:8081"
    for name, loopback in (("management", remedy), ("gRPC management", "127.0.0.1")):
        listener = listeners.get(name)
        if not (listener and listener.place and listener.is_public):
            continue
        is_shared = name == "management" and inference and inference.overlaps(listener)
        shared = f", on the same port as inference ({listener.port})" if is_shared else ""
        message, help = f"{name} is open to the network{shared}", f"move it to {loopback}"
        if config.is_on("disable_token_authorization"):
            power = "stop every worker"
            if config.is_on("enable_model_api"):
                power = "register an archive, and so run their own code here"
            effect = f"tokens are off, so whoever reaches it can {power}"
            help += ", or turn tokens on"
            yield Finding("open-management", listener.place, message, effect, help, is_error=True)
        elif is_shared:
            effect = "no firewall can tell the two apart, so only the token guards management"
            yield Finding("open-management", listener.place, message, effect, help)


@config_rule
def kserve_wrapper(config: Config, _: LintContext) -> Findings:
    """The wrapper reads the config line by line, and takes model names from `model_snapshot`."""
    entry = config.in_effect.get("model_snapshot")
    if entry and config.root("model_snapshot"):
        effect = "TorchServe reads it, but KServe's wrapper stops"
        if LINE_END.search(entry.whole.text):
            message, fix = (
                "model_snapshot takes several lines",
                on_one_line(entry.whole, entry.name),
            )
            help = "put it on one line, if this is for KServe"
            yield Finding(
                "multi-line-json", entry.key, message, effect, help, fix, config.is_for_kserve
            )
        elif config.is_for_kserve and not _is_plain_json(entry.whole.text.partition("=")[2]):
            message = "model_snapshot is not plain JSON"
            help = "write model_snapshot={...} with double quotes and no escapes"
            yield Finding("kserve-wrapper", entry.key, message, effect, help, is_error=True)
    if not config.is_for_kserve:
        return
    store = config.in_effect["model_store"].key
    if not entry:
        effect = 'KServe\'s wrapper then expects one model, named "model"'
        help = "add one: `surehand config --profile kserve` writes it"
        yield Finding("kserve-wrapper", store, "there is no model_snapshot", effect, help)
    if not config.is_on("disable_token_authorization"):
        effect = "KServe's wrapper sends none, so TorchServe 0.12 refuses its requests"
        help = "set disable_token_authorization=true, with management on loopback"
        yield Finding("kserve-wrapper", store, "tokens are on", effect, help)
    if (inference := listeners_of(config).get("inference")) and inference.port == 8080:
        message, effect = "inference listens on port 8080", "KServe's wrapper needs that port"
        yield Finding("port-clash", inference.place or store, message, effect, "use 8085")


def _is_plain_json(text: str) -> bool:
    try:
        json.loads(text)
    except ValueError:
        return False
    return True

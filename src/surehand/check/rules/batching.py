"""Rules for faults that appear only once two requests share a batch."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from surehand.check import edits
from surehand.check.context import LintContext
from surehand.check.findings import Finding
from surehand.check.redaction import shown
from surehand.check.rules.registry import Findings, model_rule
from surehand.torchserve_files.archive import Archive
from surehand.torchserve_files.code import Module
from surehand.torchserve_files.keys import ENVELOPE
from surehand.torchserve_files.location import Location
from surehand.torchserve_files.startup import RegisteredModel

_INSPECTING_CALLS = {
    "len",
    "isinstance",
    "type",
    "print",
    "debug",
    "info",
    "warning",
    "error",
    "format",
}
_MAX_CALL_DEPTH = 4


@model_rule
def envelope(model: RegisteredModel, context: LintContext) -> Findings:
    config, size = context.config, model.settings["batchSize"].number
    entry = config.in_effect.get("service_envelope")
    kind, what = config.text("service_envelope"), "the envelope {}"
    if config.is_for_kserve and config.is_on("enable_envvars_config"):
        entry, kind = config.in_effect["enable_envvars_config"], "kserve"
        what = "the envelope that KServe sets through TS_SERVICE_ENVELOPE"
    if not (entry and kind):
        return
    what, name = what.format(kind if ENVELOPE.accepts(kind) else shown(kind)), shown(model.name)
    if model.is_surehand:
        is_safe = entry.name == "service_envelope" and all(m.is_surehand for m in context.models)
        yield Finding(
            "envelope",
            entry.key,
            f"{what} is in front of {name}, a surehand handler",
            "it takes requests apart before the handler, which speaks v1 and v2 itself, sees them",
            f"remove {entry.name}",
            edits.comment_out(entry.whole, f"commented out {entry.name}") if is_safe else None,
            is_error=True,
        )
    elif size > 1 and kind != "body" and ENVELOPE.accepts(kind):
        yield Finding(
            "envelope",
            entry.key,
            f"{what} is in front of {name}, which has batchSize {size}",
            "one bad request fails all that share its batch"
            if kind == "json"
            else "it passes on only the first request of a batch, and all of them get a 503",
            "set batchSize to 1, or use a handler that needs no envelope",
            is_error=kind != "json" and entry.name == "service_envelope",
        )


@model_rule
def first_request_only(model: RegisteredModel, _: LintContext) -> Findings:
    archive, size = model.load.archive, model.settings["batchSize"]
    if archive and size.number > 1 and (place := _read_of_the_first_alone(archive)):
        yield Finding(
            "first-request-only",
            place,
            f"the handler reads only the first request of a batch of up to {size.value}",
            "when requests share a batch, all get a 503, or else the first one's answer",
            "loop over the list and return one answer for each request, or set batchSize to 1",
            is_error=True,
        )


def _read_of_the_first_alone(archive: Archive) -> Location | None:
    module, handler = archive.code.handler, archive.manifest.field("handler")
    if not module:  # TorchServe's own text_classifier has this fault.
        return handler.place if handler and handler.value == "text_classifier" else None
    functions = _Functions(module)
    entry = functions.entry(archive.manifest.text("handler").partition(":")[2] or "handle")
    if not entry or archive.is_surehand:
        return None
    reads = list(functions.reads_of_first_argument(entry, _MAX_CALL_DEPTH))
    return module.place(reads[0]) if reads and reads[0] and all(reads) else None


class _Functions:
    """A module's functions and methods by name, to follow the batch from one to the next."""

    def __init__(self, module: Module) -> None:
        statements = list(module.statements())
        self._plain = {each.name: each for each in statements if isinstance(each, ast.FunctionDef)}
        self._methods = {
            each.name: each
            for cls in statements
            if isinstance(cls, ast.ClassDef)
            for each in cls.body
            if isinstance(each, ast.FunctionDef)
        }

    def entry(self, name: str) -> ast.FunctionDef | None:
        """The function that gets the batch. An inherited `handle` passes it to `preprocess`."""
        return (
            self._plain.get(name) or self._methods.get("handle") or self._methods.get("preprocess")
        )

    def reads_of_first_argument(
        self, function: ast.FunctionDef, depth: int
    ) -> Iterator[ast.Subscript | None]:
        """Yield each `data[0]`, and None for each use that may read other requests too."""
        names = [each.arg for each in (*function.args.posonlyargs, *function.args.args)]
        name = next((each for each in names if each not in ("self", "cls")), None)
        parents = {
            child: node for node in ast.walk(function) for child in ast.iter_child_nodes(node)
        }
        for statement in function.body:
            uses = [n for n in ast.walk(statement) if isinstance(n, ast.Name) and n.id == name]
            for use in (each for each in uses if isinstance(each.ctx, ast.Load)):
                yield from self._reads(use, parents[use], function, depth)
            if isinstance(statement, ast.Assign) and set(uses) & set(statement.targets):
                return  # The name is rebound, so it no longer refers to the batch.

    def _reads(
        self, use: ast.Name, parent: ast.AST, inside: ast.FunctionDef, depth: int
    ) -> Iterator[ast.Subscript | None]:
        if isinstance(parent, ast.Subscript):
            yield parent if getattr(parent.slice, "value", None) == 0 else None
        elif isinstance(parent, ast.Call):
            is_method = isinstance(parent.func, ast.Attribute)
            called = getattr(parent.func, "attr" if is_method else "id", "")
            callee = (self._methods if is_method else self._plain).get(called)
            if called == "handle" and callee in (inside, None):
                callee = self._methods.get("preprocess")
            if callee and depth and parent.args[:1] == [use]:
                yield from self.reads_of_first_argument(callee, depth - 1)
            elif called not in _INSPECTING_CALLS:
                yield None
        elif not isinstance(parent, (ast.Compare, ast.UnaryOp, ast.If, ast.FormattedValue)):
            yield None

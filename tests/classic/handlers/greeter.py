"""An entry named `module:function`, with a package of its own beside it."""

from phrases.greetings import greet


def answer(data, context):
    if data is None:
        return None
    version = context.manifest["model"]["modelVersion"]
    return [greet(row.get("body"), f"{context.model_name} {version}") for row in data]

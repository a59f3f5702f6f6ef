"""What a user of surehand can observe, as facts: one line of text for each.

The same code observes a release, for `record.py`, and the working tree, for the tests. An addition
to surehand adds facts. A removal or a change takes a recorded fact away, which fails a test.
"""


def json_facts(value, stable=(), path="$"):
    """The type at each path of a JSON document, or the value under the keys in `stable`."""
    if isinstance(value, dict):
        for key, member in value.items():
            if key in stable and member:
                yield f"{path}.{key} = {member!r}"
            else:
                yield from json_facts(member, stable, f"{path}.{key}")
    elif isinstance(value, list):
        yield f"{path} is list"
        for member in value:
            yield from json_facts(member, stable, f"{path}[]")
    else:
        yield f"{path} is {type(value).__name__}"


def about(subject, facts):
    return [f"{subject}: {fact}" for fact in facts]

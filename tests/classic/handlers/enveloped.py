"""It answers with what an envelope made of the request, or with a v2 tensor's own numbers."""


def handle(data, context):
    if data is None:
        return None
    if "refuse" in data:
        raise ValueError("refused")
    return [
        item["data"] if isinstance(item, dict) and "datatype" in item else repr(item)
        for item in data
    ]

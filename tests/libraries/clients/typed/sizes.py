from surehand import Handler


class Sizes(Handler):
    """Measures a file."""

    def predict(
        self,
        files: list[bytes],
        in_bits: bool = False,
        limit: int | None = None,
        unit: str | None = None,
        marks: list[str] | None = None,
    ) -> list[str]:
        sizes = [len(file[:limit]) * (8 if in_bits else 1) for file in files]
        return [f"{size} {unit or 'long'}{''.join(marks or [])}" for size in sizes]

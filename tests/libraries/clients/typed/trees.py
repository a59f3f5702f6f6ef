from pydantic import BaseModel

from surehand import Handler


class Order(BaseModel):
    """It has the name of a class in orders.py."""

    value: int
    parts: list["Order"] = []


class Trees(Handler):
    def predict(self, trees: list[Order]) -> list[list[Order]]:
        return [[tree, *tree.parts] for tree in trees]

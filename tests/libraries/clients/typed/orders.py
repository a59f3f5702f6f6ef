from dataclasses import dataclass
from typing import Annotated

from pydantic import BaseModel, Field

from surehand import Handler


class Order(BaseModel):
    product: str
    prices: list[float] = Field(max_length=4)


@dataclass
class Bill:
    product: str
    total: float


class Orders(Handler):
    examples = ({"product": "tea", "prices": [1.5, 2]},)

    def predict(
        self, orders: list[Order], tax: Annotated[float, Field(ge=0, le=1)] = 0
    ) -> list[Bill]:
        return [Bill(each.product, sum(each.prices) * (1 + tax)) for each in orders]

"""A handler that returns its items, or refuses them on request."""

from surehand import Handler, InvalidInput


class Echo(Handler):
    def predict(self, items, times: int = 1, refuse: bool = False):
        if refuse:
            raise InvalidInput("not that")
        return items if times == 1 else [[item, times] for item in items]

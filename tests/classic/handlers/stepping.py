"""For continuousBatching: each call takes one step of the orders that `streamer` takes."""

import itertools
import json

from streamer import obey, steps_of


class Stepping:
    def initialize(self, context):
        self.open = {}

    def handle(self, data, context):
        ids = list(context.request_ids.values())
        # As in TorchServe's examples, a request that is missing from a call is forgotten.
        self.open = {each: self.open[each] for each in ids if each in self.open}
        for request_id, row in zip(ids, data):
            if request_id not in self.open:
                order = row["body"] if "body" in row else json.loads(row["data"])
                self.open[request_id] = order, steps_of(order), itertools.count(1)
        answers, context.stopping_criteria = [], []
        steps = [next(self.open[each][1]) for each in ids]  # All advance, even if one then fails.
        for row, request_id in enumerate(ids):
            order, _, turns = self.open[request_id]
            answer = obey(steps[row], row, context)
            if order.get("show"):
                header = context.get_request_header(row, "Host")
                answer = f"row {row} of {len(ids)}, {list(data[row])}, {header}"
            has_ended = next(turns) > len(order.get("pieces", [])) and not order.get("endless")
            verdict = None if order.get("plain") else has_ended
            context.stopping_criteria.append(lambda _, verdict=verdict: verdict)
            answers.append(answer)
        return answers

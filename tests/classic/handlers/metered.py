"""Each way to report a metric. All but one are declared in metrics.yaml."""

from ts.metrics.dimension import Dimension
from ts.metrics.metric_type_enum import MetricTypes


class Metered:
    def initialize(self, context):
        context.metrics.add_counter("Loads", 1)

    def handle(self, data, context):
        metrics = context.metrics
        for index, row in enumerate(data):
            order = row["body"]
            language = [Dimension("Language", order["language"])]
            metrics.add_counter("Words", order["words"], dimensions=language)
            metrics.add_size("InputSize", order["words"] * 2, index, "kB")
            metrics.add_percent("Confidence", 87.5)
            metrics.add_time("Thinking", 12.5)
            metrics.add_metric(
                "Spread", order["words"], "count", None, language, MetricTypes.HISTOGRAM
            )
            metrics.add_counter("Undeclared", 1)
        return ["counted"] * len(data)

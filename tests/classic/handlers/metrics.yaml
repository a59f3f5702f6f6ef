dimensions:
  - &model_name "ModelName"
  - &level "Level"
  - &language "Language"

ts_metrics:
  counter:
    - {name: Requests2XX, unit: Count, dimensions: [*level, "Hostname"]}

model_metrics:
  counter:
    - {name: Loads, unit: count, dimensions: [*model_name, *level]}
    - {name: Words, unit: count, dimensions: [*language, *model_name, *level]}
  gauge:
    - {name: HandlerTime, unit: ms, dimensions: [*model_name, *level]}
    - {name: PredictionTime, unit: ms, dimensions: [*model_name, *level]}
    - {name: InputSize, unit: kB, dimensions: [*model_name, *level]}
    - {name: Confidence, unit: percent, dimensions: [*model_name, *level]}
    - {name: Thinking, unit: ms, dimensions: [*model_name, *level]}
  histogram:
    - {name: Spread, unit: count, dimensions: [*language, *model_name, *level]}

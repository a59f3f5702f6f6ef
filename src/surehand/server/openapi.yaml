# The routes for any model. openapi.py adds those of each model that is served.
openapi: 3.1.0
info:
  title: surehand
  version: "1"
  description: >-
    Each model's own routes, and then the routes for any model and the probes.
    A request's body may have Content-Encoding: gzip. TorchServe's read-only /models routes are
    served too, and a handler that was written for TorchServe keeps that server's routes and errors.
security: [{}, {apiKey: []}]

paths:
  /predictions/{model}:
    post:
      operationId: predictions
      summary: Answer one item, a list of items, a v1 request, or Hugging Face's request
      parameters: &inference
        - $ref: "#/components/parameters/model"
        - $ref: "#/components/parameters/requestId"
      requestBody:
        required: true
        content:
          application/json:
            schema:
              anyOf:
                - $ref: "#/components/schemas/V1Request"
                - $ref: "#/components/schemas/InputsRequest"
                - {type: array, items: {}, description: Many items}
                - {description: One item, not: {anyOf: [{type: array}, {type: object, required: [instances]}]}}
          text/plain:
            schema: {type: string, description: "One item, never parsed"}
          application/octet-stream:
            schema: {type: string, format: binary}
          multipart/form-data:
            schema:
              type: object
              description: >-
                A lone `data` or `body` is the item. For a handler that takes text or bytes, so is
                the one file, and the other fields are parameters. Any other form is one dict.
              properties: {data: {type: string, format: binary}}
          application/x-www-form-urlencoded:
            schema:
              type: object
              properties: {data: {type: string}}
      responses:
        "200":
          description: >-
            The one answer, a list of answers, or a v1 response, to match the request. One answer
            that is a file is sent as it is.
          headers: &traced
            x-request-id: {$ref: "#/components/headers/requestId"}
            server-timing: {$ref: "#/components/headers/serverTiming"}
          content:
            application/json: {schema: {}}
            "*/*": {}
        <<: &failures
          "400": {$ref: "#/components/responses/Error"}
          "401": {$ref: "#/components/responses/Error"}
          "404": {$ref: "#/components/responses/Error"}
          "413": {$ref: "#/components/responses/Error"}
          "429": {$ref: "#/components/responses/TryAgain"}
          "500": {$ref: "#/components/responses/Error"}
          "503": {$ref: "#/components/responses/TryAgain"}
          "504": {$ref: "#/components/responses/Error"}
          4XX: {$ref: "#/components/responses/HandlerError"}
          5XX: {$ref: "#/components/responses/HandlerError"}

  /v1/models/{model}:predict:
    post:
      operationId: predict
      summary: KServe's v1 protocol. A v2 body is answered as on the v2 route
      parameters: *inference
      requestBody:
        required: true
        content:
          application/json:
            schema:
              anyOf:
                - $ref: "#/components/schemas/V1Request"
                - $ref: "#/components/schemas/InputsRequest"
      responses:
        "200":
          description: >-
            `predictions` holds one answer for each item, in order. A single input that is not in a
            list gets its answer alone.
          headers: *traced
          content:
            application/json:
              schema:
                anyOf:
                  - type: object
                    required: [predictions]
                    properties:
                      predictions: {type: array, items: {}}
                      errors: {$ref: "#/components/schemas/ItemErrors"}
                  - $ref: "#/components/schemas/V2Response"
                  - {description: The answer to a single input}
        <<: *failures

  /v2/models/{model}/infer:
    post: &infer
      operationId: infer
      summary: The Open Inference Protocol
      description: >-
        Item i is row i of the input or, with several inputs, a dict of their rows by name. With the
        binary tensor extension, `Inference-Header-Content-Length` counts the bytes of JSON that
        come before the tensors.
      parameters: *inference
      requestBody:
        required: true
        content: {application/json: {schema: {$ref: "#/components/schemas/V2Request"}}}
      responses:
        "200":
          description: One output for each key of dict answers, else one named `predictions`, or `output-0` if asked for
          headers: *traced
          content:
            application/json: {schema: {$ref: "#/components/schemas/V2Response"}}
            application/octet-stream: {schema: {type: string, format: binary}}
        <<: *failures

  /v2/models/{model}/versions/{version}/infer:
    post:
      <<: *infer
      operationId: inferVersion
      parameters:
        - $ref: "#/components/parameters/model"
        - $ref: "#/components/parameters/version"
        - $ref: "#/components/parameters/requestId"

  /v1/chat/completions:
    post:
      operationId: chatCompletions
      summary: OpenAI's chat completions. Also under /openai
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/ChatRequest"}
            example: {messages: [{role: user, content: Hello!}]}
      responses: &completion
        "200":
          description: The choices or, with `stream`, one event for each chunk and then [DONE]
          headers: *traced
          content:
            application/json: {schema: {$ref: "#/components/schemas/Completion"}}
            text/event-stream: {}
        4XX: {$ref: "#/components/responses/OpenAIError"}
        5XX: {$ref: "#/components/responses/OpenAIError"}

  /v1/completions:
    post:
      operationId: completions
      summary: OpenAI's plain completions. Also under /openai
      requestBody:
        required: true
        content:
          application/json:
            schema: {$ref: "#/components/schemas/CompletionRequest"}
            example: {prompt: Once upon a time}
      responses: *completion

  /v1/embeddings:
    post:
      operationId: embeddings
      summary: OpenAI's embeddings. Also under /openai
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [input]
              properties:
                input: &texts {type: [string, array], items: {type: string}, minItems: 1}
                encoding_format: {enum: [float, base64]}
                <<: &embedding
                  model: {type: string}
                  dimensions: {type: integer, minimum: 1}
                  prompt_name: {type: string}
            example: {input: [Hello!]}
      responses:
        "200":
          description: A vector of length 1 for each text
          headers: *traced
          content:
            application/json:
              schema:
                type: object
                required: [object, model, data]
                properties:
                  data: {type: array, items: {type: object, required: [object, index, embedding]}}
                  usage: &tokens {type: object, required: [prompt_tokens, total_tokens]}
        <<: &openai_failures
          4XX: {$ref: "#/components/responses/OpenAIError"}
          5XX: {$ref: "#/components/responses/OpenAIError"}

  /v1/audio/transcriptions:
    post:
      operationId: transcriptions
      summary: OpenAI's transcriptions. Also under /openai
      requestBody:
        required: true
        content:
          multipart/form-data:
            schema:
              type: object
              required: [file]
              properties:
                file: {type: string, format: binary}
                model: {type: string}
                language: {type: string}
                response_format: {enum: [json, text, srt, vtt, verbose_json]}
                timestamp_granularities[]: {enum: [segment, word]}
                stream: {type: boolean}
      responses:
        "200":
          description: The text, in the format that was asked for
          headers: *traced
          content:
            application/json: {schema: {type: object, required: [text]}}
            text/*: {}
        <<: *openai_failures

  /embed:
    post:
      operationId: embed
      summary: text-embeddings-inference's embeddings
      requestBody:
        required: true
        content:
          application/json:
            schema:
              type: object
              required: [inputs]
              properties:
                inputs: *texts
                normalize: {type: boolean, default: true}
                <<: *embedding
            example: {inputs: [Hello!]}
      responses:
        "200":
          description: A vector for each text
          headers: *traced
          content:
            application/json: {schema: {type: array, items: {type: array, items: {type: number}}}}
        <<: *failures

  /v1/rerank:
    post: &rerank
      operationId: rerankV1
      summary: Cohere's and Jina's reranking. Also under /openai
      requestBody:
        required: true
        content:
          application/json:
            schema: &documents
              type: object
              required: [query, documents]
              properties:
                model: {type: string}
                query: {type: string}
                documents: {type: array, minItems: 1, items: {type: [string, object], required: [text]}}
                top_n: {type: integer, minimum: 0}
                return_documents: {type: boolean}
                raw_scores: {type: boolean}
            example: &ranked {query: "Is it funny?", documents: [It is long., It is very funny.]}
      responses:
        "200":
          description: The documents' scores, the best first
          headers: *traced
          content:
            application/json:
              schema: &results
                type: object
                required: [id, model, results]
                properties:
                  results: {type: array, items: {type: object, required: [index, relevance_score]}}
                  usage: *tokens
        <<: *failures

  /v2/rerank:
    post:
      <<: *rerank
      operationId: rerankV2
      summary: Cohere's reranking

  /rerank:
    post:
      operationId: rerank
      summary: Jina's reranking or, with `texts`, text-embeddings-inference's
      requestBody:
        required: true
        content:
          application/json:
            schema:
              anyOf:
                - *documents
                - type: object
                  required: [query, texts]
                  properties:
                    query: {type: string}
                    texts: {type: array, minItems: 1, items: {type: string}}
                    return_text: {type: boolean}
                    raw_scores: {type: boolean}
            example: *ranked
      responses:
        "200":
          description: The scores, the best first. For `texts` they are a bare list
          headers: *traced
          content:
            application/json:
              schema:
                anyOf: [*results, {type: array, items: {type: object, required: [index, score]}}]
        <<: *failures

  /v1/models:
    get:
      operationId: listModels
      summary: The models, for KServe's clients and for OpenAI's. Also under /openai
      responses:
        "200":
          description: The names in `models`, and OpenAI's entries in `data`
          content:
            application/json:
              schema:
                type: object
                required: [models, object, data]
                properties:
                  models: {type: array, items: {type: string}}
                  object: {const: list}
                  data: {type: array, items: {type: object, required: [id, object, created, owned_by]}}
        "401": {$ref: "#/components/responses/Error"}

  /v2/models/{model}:
    get:
      operationId: modelMetadata
      summary: The model's v2 inputs and outputs, and its JSON Schemas
      parameters: [{$ref: "#/components/parameters/model"}]
      responses:
        "200":
          description: A classic handler, or a model that is still loading, has no tensors and no schema
          content: {application/json: {schema: {$ref: "#/components/schemas/ModelMetadata"}}}
        "401": {$ref: "#/components/responses/Error"}
        "404": {$ref: "#/components/responses/Error"}

  /v2/health/live:
    get:
      operationId: live
      summary: Fails only when a restart would help
      security: []
      responses:
        "200":
          description: Live
          content:
            application/json:
              schema: {type: object, required: [live], properties: {live: {const: true}}}
        "503": {$ref: "#/components/responses/TryAgain"}

  /v2/health/ready:
    get:
      operationId: ready
      summary: Whether the server can take requests
      security: []
      responses:
        "200": {$ref: "#/components/responses/Ready"}
        "503": {$ref: "#/components/responses/TryAgain"}

  /ping:
    get:
      operationId: ping
      summary: Readiness, in TorchServe's words
      security: []
      responses:
        "200":
          description: Ready
          content:
            application/json:
              schema: {type: object, required: [status], properties: {status: {const: Healthy}}}
        "503": {$ref: "#/components/responses/TryAgain"}

  /v2/models/{model}/ready:
    get:
      operationId: modelReady
      <<: &modelProbe
        summary: Whether one model can take requests
        security: []
        parameters: [{$ref: "#/components/parameters/model"}]
        responses:
          "200": {$ref: "#/components/responses/Ready"}
          "404": {$ref: "#/components/responses/Error"}
          "503": {$ref: "#/components/responses/TryAgain"}

  /v2/models/{model}/versions/{version}/ready:
    get:
      <<: *modelProbe
      operationId: versionReady
      parameters: [{$ref: "#/components/parameters/model"}, {$ref: "#/components/parameters/version"}]

  /v1/models/{model}:
    get:
      operationId: modelReadyV1
      <<: *modelProbe

components:
  securitySchemes:
    apiKey: {type: http, scheme: bearer, description: Only if the server was given a key}
  parameters:
    model: {name: model, in: path, required: true, schema: {type: string}}
    version: {name: version, in: path, required: true, schema: {type: string}, example: "1.0"}
    requestId:
      name: x-request-id
      in: header
      description: Names the request in the log. The server makes one up otherwise.
      schema: {type: string}
  headers:
    requestId: {description: The request's name in the log, schema: {type: string}}
    serverTiming: {description: Where the request's time went, schema: {type: string}}
  responses:
    Ready:
      description: Ready
      content:
        application/json:
          schema:
            type: object
            required: [ready]
            properties: {name: {type: string}, ready: {const: true}}
    Error:
      description: The request failed
      headers: *traced
      content: &error {application/json: {schema: {$ref: "#/components/schemas/Error"}}}
    HandlerError:
      description: The request failed. A handler may choose any status, and a code of its own
      headers: *traced
      content: *error
    OpenAIError:
      description: The request failed
      headers: *traced
      content:
        application/json:
          schema:
            type: object
            required: [error]
            properties: {error: {type: object, required: [message, type, param, code]}}
    TryAgain:
      description: The queue is full, or the model is not ready
      headers:
        <<: *traced
        retry-after: {description: Seconds, schema: {type: integer}}
      content: *error
  schemas:
    Error:
      type: object
      required: [error, code]
      properties:
        error: {type: string, description: "What went wrong and how to fix it. The wording may change"}
        code:
          type: string
          description: One of the examples, or a handler's own
          examples:
            - invalid_input
            - unauthorized
            - not_found
            - too_large
            - queue_full
            - model_failed
            - out_of_memory
            - worker_died
            - internal_error
            - not_ready
            - deadline_exceeded
    CompletionRequest:
      type: object
      required: [prompt]
      properties:
        prompt: {type: [string, array], items: {type: string}}
        <<: &generation
          model: {type: string, description: "With one model for the task, any name does"}
          max_tokens: {type: integer, minimum: 1}
          temperature: {type: number, minimum: 0, maximum: 2, description: 0 is greedy}
          top_p: {type: number, minimum: 0, maximum: 1}
          n: {type: integer, minimum: 1, maximum: 128}
          stop: {type: [string, array], items: {type: string}}
          seed: {type: integer}
          stream: {type: boolean}
          stream_options: {type: object, properties: {include_usage: {type: boolean}}}
    ChatRequest:
      type: object
      required: [messages]
      properties:
        messages:
          type: array
          minItems: 1
          items:
            type: object
            required: [role]
            properties:
              role: {enum: [system, developer, user, assistant, tool]}
              content: {type: [string, array, "null"], items: {type: object, required: [type, text]}}
              tool_calls: {type: array, items: {type: object, required: [function]}}
        tools: {type: array, items: {type: object, required: [type, function]}}
        max_completion_tokens: {type: integer, minimum: 1}
        <<: *generation
    Completion:
      type: object
      required: [id, object, created, model, choices]
      properties:
        choices:
          type: array
          items:
            type: object
            required: [index, finish_reason]
            properties:
              text: {type: string}
              message: {type: object, required: [role, content]}
              finish_reason: {type: string, examples: [stop, length, tool_calls]}
        usage: {type: [object, "null"], required: [prompt_tokens, completion_tokens, total_tokens]}
    OnError:
      type: string
      enum: [request, item]
      default: request
      description: What a bad item fails. With "item", its answer is null and "errors" says why
    ItemErrors:
      type: array
      description: The items that failed, if the request had on_error "item"
      items:
        allOf: [{$ref: "#/components/schemas/Error"}]
        type: object
        required: [index]
        properties: {index: {type: integer, minimum: 0}}
    Parameters:
      type: object
      description: Keyword arguments of the handler's hooks
      maxProperties: 1000
    V1Request:
      type: object
      required: [instances]
      properties:
        instances: {type: array, items: {}}
        parameters: {$ref: "#/components/schemas/Parameters"}
        on_error: {$ref: "#/components/schemas/OnError"}
      examples: [{instances: [a, b c]}]
    InputsRequest:
      type: object
      description: >-
        As KServe's and Hugging Face's clients send. Any other key is a parameter. On /predictions,
        a handler that takes such an object gets it as its item.
      required: [inputs]
      properties:
        inputs: {description: "One item, or a list of items"}
        parameters: {$ref: "#/components/schemas/Parameters"}
        options:
          type: object
          description: These change nothing
          propertyNames: {enum: [use_cache, use_gpu, wait_for_model]}
        stream: {const: false}
      examples: [{inputs: a}]
    V2Request:
      type: object
      required: [inputs]
      properties:
        id: {type: string}
        parameters: {$ref: "#/components/schemas/Parameters"}
        inputs:
          type: array
          minItems: 1
          maxItems: 10000
          items: {$ref: "#/components/schemas/Tensor"}
        outputs:
          type: array
          maxItems: 10000
          items:
            type: object
            required: [name]
            properties:
              name: {type: string}
              parameters: {type: object, properties: {binary_data: {type: boolean}}}
      examples: [{inputs: [{name: text, shape: [2], datatype: BYTES, data: [a, b c]}]}]
    V2Response:
      type: object
      required: [model_name, id, outputs]
      properties:
        model_name: {type: string}
        id: {type: string}
        outputs: {type: array, items: {$ref: "#/components/schemas/Tensor"}}
    ModelMetadata:
      type: object
      required: [name, platform, inputs, outputs]
      properties:
        name: {type: string}
        platform: {type: string}
        inputs: &tensors {type: array, items: {type: object, required: [name, datatype, shape]}}
        outputs: *tensors
        schema: {type: object, required: [description, item, parameters, answer]}
    Tensor:
      type: object
      required: [name, shape, datatype, data]
      properties:
        name: {type: string}
        shape:
          type: array
          description: >-
            The first size counts the items. An input has up to 16 sizes, or none for one item.
            A BYTES input may have the shape [-1].
          items: {type: integer, minimum: -1}
        datatype:
          enum: [BOOL, UINT8, UINT16, UINT32, UINT64, INT8, INT16, INT32, INT64, FP16, BF16, FP32, FP64, BYTES]
        data:
          type: [array, string, number, boolean]
          description: Flat or nested, in row-major order. An input's single value needs no list.
        parameters: {type: object}

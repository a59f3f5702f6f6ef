"""The paths that OpenAI's and Cohere's clients call in vain, each with what to do instead."""

_OPENAI = "(/openai)?(/v1)?"

ADVICE = {
    "(/openai)?/(chat/completions|completions|embeddings|audio/transcriptions)": (
        "End the client's base URL with /v1"
    ),
    f"{_OPENAI}/responses": (
        "OpenAI's Responses API is not served. Use chat completions: POST to /v1/chat/completions"
    ),
    f"{_OPENAI}/audio/translations": (
        "Translations are not served. For the text in the language that is spoken, POST to "
        "/v1/audio/transcriptions"
    ),
    "/v[12]/(embed|chat)": (
        "Of Cohere's API, only rerank is served. Use OpenAI's client, which calls /v1/embeddings "
        "and /v1/chat/completions"
    ),
}

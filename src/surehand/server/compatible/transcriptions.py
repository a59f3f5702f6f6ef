"""OpenAI's transcriptions, from answers shaped like those of transformers' speech pipeline."""

from __future__ import annotations

import html
from typing import Any, Literal, NamedTuple

from surehand.core.errors import InvalidInput
from surehand.core.pieces import CountedAnswer
from surehand.core.protocol.events import DONE, STREAM_HEADERS, event
from surehand.core.protocol.messages import DecodedRequest, HttpResponse, Part, dump_json
from surehand.server.compatible.errors import unfit_answer
from surehand.server.compatible.numbers import as_number
from surehand.server.compatible.request import TaskRequest
from surehand.server.compatible.route import TaskRoute

_TIMED_FORMATS = ("srt", "vtt", "verbose_json")
_GRANULARITIES = "timestamp_granularities"
_CHUNKS = '"chunks", each with a "text" and a "timestamp" of two numbers'


class _Chunk(NamedTuple):
    start: float
    end: float
    text: str


def decode_transcription(request: TaskRequest) -> DecodedRequest[HttpResponse]:
    sound = request.require("file")
    if not isinstance(sound, Part):
        raise InvalidInput('"file" must be an uploaded file. With curl, write -F file=@PATH')
    kind = request.take(
        "response_format", Literal["json", "text", "srt", "vtt", "verbose_json"], "json"
    )
    is_streamed = request.take("stream", bool, False)
    if is_streamed and kind in _TIMED_FORMATS:
        raise InvalidInput(f'a stream holds only text, not {kind}. Leave "stream" out')
    times_words = _ask_for_times(request, kind)
    language = request.take("language", str) or None
    request.pass_on("language", language)
    if kind == "verbose_json" and not language and request.declares("return_language"):
        request.parameters["return_language"] = True
    request.pass_on("prompt", request.take("prompt", str) or None)
    request.pass_on("temperature", request.take("temperature", float), neutral=[0])
    request.refuse("chunking_strategy", ["auto"])
    request.ignore("user")

    def reply(counted: list[CountedAnswer]) -> HttpResponse:
        ((given, usage),) = counted
        answer = given if isinstance(given, dict) else {"text": given}
        if not isinstance(answer.get("text"), str):
            raise unfit_answer(request.model.name, "transcriptions", 'a text, or a "text"', given)
        text, seconds = answer["text"].strip(), usage.audio_seconds if usage else None
        if is_streamed:
            return _as_events(text)
        if kind == "text":
            return _as_text(text + "\n", "text/plain")
        body: dict[str, Any] = {"text": text}
        if seconds is not None:
            body["usage"] = {"type": "duration", "seconds": seconds}
        if kind == "json":
            return HttpResponse(dump_json(body))
        chunks = _chunks(answer.get("chunks"), seconds)
        if chunks is None:
            raise unfit_answer(request.model.name, "transcriptions", _CHUNKS, given)
        if kind != "verbose_json":
            return _as_srt(chunks) if kind == "srt" else _as_vtt(chunks)
        heard = language or next((each.get("language") for each in answer["chunks"]), None)
        known = {"task": "transcribe", "language": heard, "duration": seconds}
        body |= {name: value for name, value in known.items() if value is not None}
        return HttpResponse(dump_json(body | _timed(chunks, times_words)))

    return DecodedRequest([sound.content], request.parameters, "file", reply, wants_usage=True)


def _ask_for_times(request: TaskRequest, kind: str) -> bool:
    """Return whether the chunks will be words, and not segments."""
    units = set(request.take(_GRANULARITIES, list[Literal["word", "segment"]], []))
    if len(units) > 1:
        raise InvalidInput(f'"{_GRANULARITIES}" takes "word" or "segment", not both. Send one')
    times_words = "word" in units
    if times_words and kind != "verbose_json":
        raise InvalidInput('the times of words need "response_format" to be verbose_json')
    if kind in _TIMED_FORMATS:
        request.pass_on(kind, "word" if times_words else True, "return_timestamps")
    return times_words


def _chunks(given: Any, seconds: float | None) -> list[_Chunk] | None:
    """Return the chunks that hold text, or None if these are not chunks."""
    if not isinstance(given, list):
        return None
    chunks = []
    for each in given:
        try:
            text, (start, end) = each["text"], each["timestamp"]
        except (LookupError, TypeError, ValueError):
            return None
        end = seconds if end is None else end  # Whisper gives none if the speech is cut off.
        if not isinstance(text, str):
            return None
        if not text.strip():
            continue
        start, end = as_number(start), as_number(end)
        if start is None or end is None or start < 0:
            return None
        chunks.append(_Chunk(start, max(start, end), text))
    return chunks


def _timed(chunks: list[_Chunk], are_words: bool) -> dict[str, Any]:
    if are_words:
        words = [{"word": text.strip(), "start": start, "end": end} for start, end, text in chunks]
        return {"words": words}
    return {"segments": [{"id": index, **each._asdict()} for index, each in enumerate(chunks)]}


def _as_srt(chunks: list[_Chunk]) -> HttpResponse:
    cues = (f"{number}\n{_cue(each, ',')}" for number, each in enumerate(chunks, 1))
    return _as_text("".join(cues), "text/plain")


def _as_vtt(chunks: list[_Chunk]) -> HttpResponse:
    escaped = (each._replace(text=html.escape(each.text, quote=False)) for each in chunks)
    return _as_text("WEBVTT\n\n" + "".join(_cue(each, ".") for each in escaped), "text/vtt")


def _cue(chunk: _Chunk, point: str) -> str:
    """The text goes on one line, since an empty line would end the cue."""
    text = " ".join(chunk.text.split())
    return f"{_clock(chunk.start, point)} --> {_clock(chunk.end, point)}\n{text}\n\n"


def _clock(seconds: float, point: str) -> str:
    whole, milliseconds = divmod(round(seconds * 1000), 1000)
    return f"{whole // 3600:02}:{whole // 60 % 60:02}:{whole % 60:02}{point}{milliseconds:03}"


def _as_text(text: str, media_type: str) -> HttpResponse:
    headers = {"content-type": f"{media_type}; charset=utf-8"}
    return HttpResponse(text.encode(errors="replace"), headers=headers)


def _as_events(text: str) -> HttpResponse:
    """The pipeline gives its text all at once, so there is one delta."""
    delta = event({"type": "transcript.text.delta", "delta": text})
    done = event({"type": "transcript.text.done", "text": text})
    return HttpResponse(delta + done + DONE, headers=STREAM_HEADERS)


TRANSCRIPTIONS = TaskRoute("transcriptions", decode_transcription, takes_form=True)

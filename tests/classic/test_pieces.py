"""A classic handler's pieces, without HTTP."""

import asyncio
import json
import struct
import uuid

import pytest
from hypothesis import given
from hypothesis import strategies as st
from ts.context import Context, RequestProcessor

from classic.stores import HANDLERS, SMALL_TORCH
from surehand.classic.piece_socket import read_message
from surehand.classic.replies import TorchServeError
from surehand.classic.requests import classic_request, new_request_id
from surehand.classic.spec import classic_spec
from surehand.core.errors import RequestError
from surehand.core.model_config import ModelConfig
from surehand.core.protocol.messages import Part
from surehand.core.telemetry import RequestStats
from surehand.server.endpoint import infer, infer_in_pieces
from surehand.torchserve_files.registration import Registration
from surehand.workers.launch import in_processes
from surehand.workers.pool import WorkerPool

pytestmark = pytest.mark.slow

_HEADERS = st.dictionaries(st.text(max_size=5), st.text(max_size=5), max_size=2)


@given(st.lists(st.tuples(st.binary(), st.integers(200, 599), _HEADERS), max_size=3), st.text())
def test_what_torchserve_encodes_is_read_back(pieces, text):
    from ts.protocol.otf_message_handler import create_predict_response

    context = Context("m", "", None, 1, None, "")
    context.request_processor = [RequestProcessor({}) for _ in pieces]
    for row, (_, status, headers) in enumerate(pieces):
        context.set_response_status(status, "A phrase", row)
        context.get_response_headers(row).update(headers)
    ids = {row: f"id {row}" for row in range(len(pieces))}
    content = create_predict_response([each[0] for each in pieces], ids, text, 200, context)
    assert read_message(content) == (200, text, list(zip(ids.values(), pieces)))
    with pytest.raises(ValueError, match="one whole reply"):
        read_message(content[:-1])


def test_a_negative_length_is_refused():
    with pytest.raises(ValueError, match="one whole reply"):
        read_message(struct.pack("!iii", 200, -2, -1))


def test_request_ids_are_random_uuids():
    ids = {new_request_id() for _ in range(100)}
    assert len(ids) == 100
    assert all(str(uuid.UUID(each, version=4)) == each for each in ids)


def run(folder, handler, is_continuous, test):
    """Call `test` with a function that asks for an order, in pieces if it is given a list."""
    for name in ("streamer.py", "stepping.py"):
        (folder / name).write_text((HANDLERS / name).read_text())
    (folder / "torch.py").write_text(SMALL_TORCH)
    registration = Registration(handler, is_continuous=is_continuous)
    spec = classic_spec("m", registration, folder, ModelConfig())

    async def main():
        async with WorkerPool("m", in_processes(spec, folder), spec.config.settings) as pool:
            await pool.loaded()

            async def ask(order, pieces=None):
                body = Part(json.dumps(order).encode(), "application/json")
                decoded = classic_request(new_request_id(), {}, [("body", body)], "")

                async def write(piece):
                    pieces.append(piece.body)

                with pool.open_request(RequestStats()) as request:
                    if pieces is None:
                        return await infer(pool, request, lambda _: decoded)
                    return await infer_in_pieces(pool, request, lambda _: decoded, write)

            await test(ask)

    asyncio.run(main())


@pytest.mark.parametrize("handler", ["streamer", "stepping"])
def test_a_caller_gets_the_pieces_one_by_one_or_joined(tmp_path, handler):
    async def test(ask):
        order, pieces = {"pieces": [{"piece": "a", "status": 201}, "b"], "last": "c"}, []
        assert ((await ask(order, pieces)).body, pieces) == (b"c", [b"a", b"b"])
        joined = await ask(order)
        assert (joined.body, joined.status) == (b"abc", 201)
        assert "ts_stream_next" not in joined.headers
        for failure in ({"raise": 1}, {"refuse": 422}):
            for pieces in (None, []):
                with pytest.raises(RequestError):
                    await ask({"pieces": ["a", failure]}, pieces)
                assert pieces in (None, [b"a"])
        with pytest.raises(TorchServeError, match="too large to join"):
            await ask({"pieces": [{"size": 1 << 24}] * 17})

    run(tmp_path, handler, handler == "stepping", test)


def test_a_handler_that_needs_continuous_batching_gives_no_partial_answer(tmp_path):
    async def test(ask):
        with pytest.raises(RequestError, match="Set continuousBatching: true"):
            await ask({"pieces": ["a"]})

    run(tmp_path, "stepping", False, test)

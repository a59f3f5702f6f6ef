"""A client of TorchServe's gRPC services, generated from the .proto files in its installed jar."""

import functools
import tempfile
import zipfile
from pathlib import Path
from typing import NamedTuple

import grpc
import ts
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory
from grpc_tools import protoc

_PROTOS = ("inference.proto", "management.proto")
_OPTIONS = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]


class Outcome(NamedTuple):
    code: str
    details: str
    messages: list
    """The first field of each message that came."""


@functools.cache
def methods():
    """The descriptor of each method of both services, by name."""
    [jar] = Path(ts.__file__).parent.glob("frontend/*.jar")
    with tempfile.TemporaryDirectory() as folder, zipfile.ZipFile(jar) as members:
        members.extractall(folder, [name for name in members.namelist() if name.endswith(".proto")])
        compiled = Path(folder, "compiled")
        flags = [f"-I{folder}", "--include_imports", f"--descriptor_set_out={compiled}"]
        assert protoc.main(["protoc", *flags, *_PROTOS]) == 0
        files = descriptor_pb2.FileDescriptorSet.FromString(compiled.read_bytes()).file
    pool = descriptor_pool.DescriptorPool()
    for file in files:
        pool.Add(file)
    return {
        method.name: method
        for name in _PROTOS
        for service in pool.FindFileByName(name).services_by_name.values()
        for method in service.methods
    }


def message(name, **fields):
    return message_factory.GetMessageClass(methods()[name].input_type)(**fields)


def open_call(channel, name, content, metadata=()):
    """Start a call, and return the iterator of its messages. Every kind is the same on the wire."""
    method = methods()[name]
    start = channel.unary_stream(
        f"/{method.containing_service.full_name}/{name}",
        response_deserializer=message_factory.GetMessageClass(method.output_type).FromString,
    )
    # TorchServe opens its gRPC ports after the HTTP ones.
    return start(content, timeout=120, metadata=metadata, wait_for_ready=True)


def channel_to(address):
    return grpc.insecure_channel(address, _OPTIONS)


def call(server, name, /, metadata=(), address=None, content=None, **fields):
    """Call a method on the port that TorchServe has it on. `content` replaces the message."""
    is_management = "management" in methods()[name].full_name
    address = address or (server.grpc_management_address if is_management else server.grpc_address)
    if content is None:
        content = message(name, **fields).SerializeToString()
    messages = []
    with channel_to(address) as channel:
        try:
            for reply in open_call(channel, name, content, metadata):
                messages.append(getattr(reply, reply.DESCRIPTOR.fields[0].name))
        except grpc.RpcError as error:
            return Outcome(error.code().name, error.details(), messages)
    return Outcome("OK", "", messages)

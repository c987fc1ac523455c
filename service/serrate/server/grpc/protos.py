"""Protobuf files from short declarations, in a descriptor pool of serrate's own.

Generated classes would be tied to a version of protobuf, and their names would clash with tritonclient's.
"""

from typing import Any

from google.protobuf import descriptor_pool, message_factory
from google.protobuf.descriptor_pb2 import DescriptorProto, FileDescriptorProto

POOL = descriptor_pool.DescriptorPool()


def declare(service: str, methods: dict[str, str], types: dict[str, str]) -> dict[str, Any]:
    """Adds a file with one service to the pool, and gives its message classes by name.

    A method is `[stream] Request -> [stream] Response`. A type is `enum` and its values, or a message's fields, with
    commas between them. A field is `[repeated | oneof | map] type name`, and a map's keys are strings. Fields are
    numbered from 1, and `reserved` skips a number.
    """
    package, _, name = service.rpartition(".")
    file = FileDescriptorProto(name=f"{service.replace('.', '/').lower()}.proto", package=package, syntax="proto3")
    declared = file.service.add(name=name)
    for method, signature in methods.items():
        takes, gives = map(str.split, signature.split("->"))
        added = declared.method.add(name=method, input_type=takes[-1], output_type=gives[-1])
        added.client_streaming, added.server_streaming = takes[0] == "stream", gives[0] == "stream"
    messages: dict[str, DescriptorProto] = {}
    for path, parts in types.items():
        outer, _, name = path.rpartition(".")
        if parts.startswith("enum "):
            enum = messages[outer].enum_type.add(name=name)
            for number, value in enumerate(parts.split()[1:]):
                enum.value.add(name=value, number=number)
        else:
            messages[path] = (messages[outer].nested_type if outer else file.message_type).add(name=name)
            _add_fields(messages[path], parts)
    POOL.AddSerializedFile(file.SerializeToString())
    return {path: message_factory.GetMessageClass(POOL.FindMessageTypeByName(f"{package}.{path}")) for path in messages}


def _add_fields(message: DescriptorProto, fields: str) -> None:
    for number, words in enumerate(map(str.split, fields.split(",")), 1):
        if words in ([], ["reserved"]):
            continue
        *label, kind, name = words
        field = message.field.add(name=name, number=number, label="LABEL_OPTIONAL")
        if label == ["map"]:
            entry = message.nested_type.add(name=f"{name.title()}Entry", options={"map_entry": True})
            _add_fields(entry, f"string key, {kind} value")
            kind = entry.name
        if label == ["oneof"]:
            field.oneof_index = 0
            if not message.oneof_decl:
                message.oneof_decl.add(name="choice")
        elif label:
            field.label = field.LABEL_REPEATED
        if kind.islower():
            field.type = getattr(field, f"TYPE_{kind.upper()}")
        else:
            field.type_name = kind

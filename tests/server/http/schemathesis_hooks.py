"""What schemathesis needs to know of serrate: how to speak msgpack, and which refusals no schema could foretell."""

import re

import msgpack
import schemathesis

BEYOND_A_SCHEMA = re.compile(
    "|".join(
        [
            # One field against another.
            r"rows, but|must give the number of rows|is also given at|is required, with shape",
            r"weights for \d+ values",
            r"expected a number from 0 to|cover \d+ values|offsets must|offsets for \d+ lengths|runs past the end",
            r"a KJT has no holes|divided evenly|strides add up|different strides|a list for each of the",
            r"'top_k' must be a whole number, 1 or more, not null",  # beside `rank_by`
            r"^(indices|items): the model has no such output",  # they come with a parameter
            # The range of an id that is a string, or stands in a flat form.
            r"is outside feature|at most 64 bits|is not a finite",
            # A tensor's name, datatype and shape against its data and the other tensors.
            r"expected shape|but data has|not nested as|not a value of|exactly one of 'data'|twice",
            r"send this feature as|binary_data_size is|its binary data has|expected a number, found",
            r"rows, and a retrieval or a feed takes one",
        ]
    )
)


@schemathesis.serializer("application/msgpack")
def pack(context, value):
    """msgpack has no integer beyond 64 bits, so one goes as a float."""
    return value if isinstance(value, bytes) else msgpack.packb(value, default=float, unicode_errors="surrogatepass")


@schemathesis.deserializer("application/msgpack")
def unpack(context, response):
    return msgpack.unpackb(response.content)


def is_about_a_blend_in_a_string(refusal, body):
    """`contentMediaType` says that such a string is JSON, but nothing of what is in it."""
    blend = (body.get("parameters") or {}).get("rank_by") if isinstance(body, dict) else None
    return isinstance(blend, str) and "{" in blend and (refusal.get("path") or "").startswith("rank_by")


@schemathesis.check
def a_valid_body_is_refused_only_for_what_a_schema_cannot_say(context, response, case):
    if response.status_code in (400, 422) and case.meta.generation.mode.is_positive:
        refusal = response.json()
        assert BEYOND_A_SCHEMA.search(refusal["error"]) or is_about_a_blend_in_a_string(refusal, case.body), refusal

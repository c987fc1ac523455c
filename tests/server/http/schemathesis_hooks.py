"""What schemathesis needs to know of serrate: how to speak msgpack, and which refusals no schema could foretell."""

import re

import msgpack
import schemathesis

BEYOND_A_SCHEMA = re.compile(
    "|".join(
        [
            # One field against another.
            r"rows, but|must give the number of rows|is also given at|is required, with shape|weights for \d+ values",
            r"expected a number from 0 to|cover \d+ values|offsets must|offsets for \d+ lengths|runs past the end",
            r"a KJT has no holes|divided evenly|strides add up|different strides|a list for each of the",
            r"'top_k' must be a whole number, 1 or more, not null",  # beside `rank_by`
            # The range of an id that is a string, or stands in a flat form.
            r"is outside feature|at most 64 bits|is not a finite",
            # A tensor's name, datatype and shape against its data and the other tensors.
            r"expected shape|but data has|not nested as|not a value of|exactly one of 'data'|twice",
            r"send this feature as|binary_data_size is|its binary data has|expected a number, found",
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


@schemathesis.check
def a_valid_body_is_refused_only_for_what_a_schema_cannot_say(context, response, case):
    if response.status_code in (400, 422) and case.meta.generation.mode.is_positive:
        assert BEYOND_A_SCHEMA.search(response.json()["error"]), response.text

"""A table as bytes."""

import pyarrow as pa


def as_stream(table: pa.Table) -> pa.Buffer:
    """In one batch, from which a few rows are quick to take."""
    table, sink = table.combine_chunks().replace_schema_metadata(), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue()

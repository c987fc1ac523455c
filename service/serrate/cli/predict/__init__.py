"""`serrate predict`. An input of any format is read as `Part`s, and each is decoded, scored and written.

Only `table_input` and `table_output` need pyarrow.
"""

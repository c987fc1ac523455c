"""Files of rows, as `serrate predict` and stored items read them. `formats` and `rows` need no pyarrow."""

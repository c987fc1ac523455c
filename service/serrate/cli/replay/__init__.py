"""Load tests: made-up or recorded requests, sent at a rate that does not wait for answers. It needs no torch."""

"""serrate measured beside other servers, under stress, and with no HTTP: `python -m benchmarks --help`. Linux only."""

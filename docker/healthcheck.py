#!/usr/bin/env python3
"""`healthcheck.py PID` exits 0 if the server that this process started is ready.

It finds the address as the server did: from that process's flags, the environment and the config file.
"""

import ssl
import sys
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from pathlib import Path

import typer

from serrate.cli.flags import EVERYTHING, with_settings
from serrate.core.settings import Settings

TIMEOUT_SECONDS = 5

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False)


@app.command(context_settings={"allow_extra_args": True, "ignore_unknown_options": True})
@with_settings(EVERYTHING)
def check(settings: Settings) -> None:
    host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(settings.host, settings.host)
    connection = HTTPConnection(host, settings.port, TIMEOUT_SECONDS)
    if settings.tls_cert:
        # The certificate names the host that callers know, not this address, and the check sends no secret.
        trusting = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
        trusting.check_hostname, trusting.verify_mode = False, ssl.CERT_NONE
        connection = HTTPSConnection(host, settings.port, timeout=TIMEOUT_SECONDS, context=trusting)
    try:
        connection.request("GET", "/health/ready")
        reply = connection.getresponse()
        print(reply.read().decode())
    except (OSError, HTTPException) as error:
        sys.exit(f"no answer from {host}, port {settings.port}: {error}")
    sys.exit(0 if reply.status == 200 else 1)


if __name__ == "__main__":
    words = Path("/proc", sys.argv[1], "cmdline").read_text().split("\0")
    app([word for word in words if word != "--"])  # tini's `--` would hide the flags that follow it

"""How requests arrive: HTTP, gRPC, the server's processes, and Ray Serve."""

"""The Open Inference Protocol over gRPC. All but `port` need the extra `grpc`."""

import os

# gRPC reads these as it is imported. Its own log lines are in neither of serrate's formats, and its fork handlers
# would run whenever a process is started to prepare a model.
os.environ.setdefault("GRPC_VERBOSITY", "NONE")
os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")

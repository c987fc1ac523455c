"""The processes of a server: a supervisor, and the workers and engines that it keeps running."""

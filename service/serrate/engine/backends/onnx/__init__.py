"""The ONNX back end: a stage is translated, operator by operator, and ONNX Runtime runs it."""

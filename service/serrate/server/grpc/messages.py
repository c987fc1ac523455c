"""The Open Inference Protocol's protobuf messages."""

from serrate.server.grpc.protos import declare

INFERENCE = "inference.GRPCInferenceService"

_METHODS = ("ServerLive", "ServerReady", "ModelReady", "ServerMetadata", "ModelMetadata", "ModelInfer")
_TENSOR = "string name, string datatype, repeated int64 shape"
_PARAMETERS = "map InferParameter parameters"
_TYPES = {
    "ServerLiveRequest": "",
    "ServerLiveResponse": "bool live",
    "ServerReadyRequest": "",
    "ServerReadyResponse": "bool ready",
    "ModelReadyRequest": "string name, string version",
    "ModelReadyResponse": "bool ready",
    "ServerMetadataRequest": "",
    "ServerMetadataResponse": "string name, string version, repeated string extensions",
    "ModelMetadataRequest": "string name, string version",
    "ModelMetadataResponse": """string name, repeated string versions, string platform,
        repeated TensorMetadata inputs, repeated TensorMetadata outputs, map string properties""",
    "ModelMetadataResponse.TensorMetadata": _TENSOR,
    "ModelInferRequest": f"""string model_name, string model_version, string id, {_PARAMETERS},
        repeated InferInputTensor inputs, repeated InferRequestedOutputTensor outputs,
        repeated bytes raw_input_contents""",
    "ModelInferRequest.InferInputTensor": f"{_TENSOR}, {_PARAMETERS}, InferTensorContents contents",
    "ModelInferRequest.InferRequestedOutputTensor": f"string name, {_PARAMETERS}",
    "ModelInferResponse": f"""string model_name, string model_version, string id, {_PARAMETERS},
        repeated InferOutputTensor outputs, repeated bytes raw_output_contents""",
    "ModelInferResponse.InferOutputTensor": f"{_TENSOR}, {_PARAMETERS}, InferTensorContents contents",
    "InferParameter": """oneof bool bool_param, oneof int64 int64_param, oneof string string_param,
        oneof double double_param, oneof uint64 uint64_param""",
    "InferTensorContents": """repeated bool bool_contents, repeated int32 int_contents, repeated int64 int64_contents,
        repeated uint32 uint_contents, repeated uint64 uint64_contents, repeated float fp32_contents,
        repeated double fp64_contents, repeated bytes bytes_contents""",
}

MESSAGES = declare(INFERENCE, {method: f"{method}Request -> {method}Response" for method in _METHODS}, _TYPES)

"""Every setting, declared once. Its flag, its `SERRATE_*` variable, its config key and its help follow from here."""

from dataclasses import Field, dataclass, field, fields
from enum import EnumType, StrEnum
from pathlib import Path
from typing import Any, cast

from serrate.core.rules import OutOfRange, UnknownFeatures
from serrate.errors import ConfigError


class ProcessLayout(StrEnum):
    AUTO = "auto"
    WHOLE = "whole"
    SPLIT = "split"


class TableDtype(StrEnum):
    EXACT = "exact"
    FP16 = "fp16"
    INT8 = "int8"
    INT4 = "int4"


class BackendName(StrEnum):
    AUTO = "auto"
    EAGER = "eager"
    NATIVE = "native"
    ONNX = "onnx"
    INDUCTOR = "inductor"


class Precision(StrEnum):
    FP32 = "fp32"
    TF32 = "tf32"
    BF16 = "bf16"
    FP16 = "fp16"
    INT8 = "int8"


class Batching(StrEnum):
    """When a model's requests may be joined, padded and split. `auto` is where its rows are proved independent."""

    AUTO = "auto"
    NEVER = "never"
    ALWAYS = "always"


class LogFormat(StrEnum):
    TEXT = "text"
    JSON = "json"


def setting(default: Any, help: str, *, least: float | None = None, most: float | None = None) -> Any:
    return field(default=default, metadata={"help": help, "least": least, "most": most})


def key_of(name: str) -> str:
    return name.rstrip("_")


def flag_of(name: str) -> str:
    return "--" + key_of(name).replace("_", "-")


def variable_of(name: str) -> str:
    return "SERRATE_" + key_of(name).upper()


def out_of_bounds(declared: Field[Any], value: Any) -> str | None:
    least, most = declared.metadata["least"], declared.metadata["most"]
    if value is None or least is None or (least <= value and (most is None or value <= most)):
        return None
    return f"must be {f'at least {least}' if most is None else f'{least} to {most}'}, not {value}"


@dataclass(frozen=True)
class Settings:
    host: str = setting("127.0.0.1", "The address to listen on; 0.0.0.0 is every interface.")
    port: int = setting(8000, "The port to listen on; 0 picks a free one.", least=0, most=65535)
    grpc_port: int | None = setting(None, "A port to serve gRPC on too; 0 picks a free one.", least=0, most=65535)
    api_key: tuple[str, ...] = setting((), "A key that callers must send. Repeatable; commas separate several too.")
    api_keys_file: Path | None = setting(
        None, "A file of such keys, one on each line. It is read again when it changes."
    )
    tls_cert: Path | None = setting(None, "A PEM certificate, with which the ports speak TLS.")
    tls_key: Path | None = setting(None, "Its private key, unless the certificate's file holds it.")
    log_format: LogFormat = setting(LogFormat.TEXT, "How log lines are written.")
    access_log: bool = setting(False, "Log every predict request, and not only those that get 500.")
    profile_dir: Path | None = setting(None, "Sample each model's traffic into NAME.profile.json in this folder.")
    prediction_log: Path | None = setting(None, "Write sampled requests and their scores to Parquet in this folder.")
    prediction_log_share: float = setting(0.01, "The share of the requests that go there.", least=0, most=1)
    feature_metrics: bool = setting(False, "Sample each feature's range, lengths and empty share into the metrics.")
    audit_cores: float = setting(
        0.01, "The share of one core for checking answers against the exported graph; 0 is none.", least=0, most=1
    )

    device: str = setting("auto", "Where models run: cpu, cuda:N, cuda (every GPU) or auto (cuda if there is one).")
    workers: int | None = setting(
        None,
        "Processes that speak HTTP, in all. By default one for each core (half as many, if split), up to 8 a device.",
        least=1,
        most=256,
    )
    layout: ProcessLayout = setting(
        ProcessLayout.AUTO,
        "Whether each worker runs the models (whole) or feeds an engine process (split). auto splits on GPUs.",
    )
    threads: int | None = setting(None, "Threads that one batch may use. By default the cores that are left.", least=1)
    cache_dir: Path | None = setting(None, "Where prepared models and compiled code go. By default the user's cache.")
    prepare_seconds: float | None = setting(
        None, "How long preparing a version may take. By default 5 minutes, and a second for each 10 MB.", least=0.1
    )
    prepare_bytes: int | None = setting(
        None, "How much memory that may take, beside mapped tables. By default three quarters of it all.", least=1
    )
    backend: BackendName = setting(BackendName.AUTO, "The back end for all that it can run. auto takes the fastest.")
    precision: Precision = setting(
        Precision.FP32, "How wide linear layers compute, where that is quicker. Lower ones change scores a little."
    )
    compile: bool | None = setting(
        None, "Compile the graph in the background, and use that where it is quicker. By default only on a GPU."
    )
    native: bool = setting(True, "Use serrate's own C++ decoder and, where they are quicker, its CPU kernels.")
    cuda_graphs: bool = setting(True, "On a GPU, run each batch as a CUDA graph, as far as its shapes are fixed.")
    table_dtype: TableDtype = setting(
        TableDtype.EXACT, "How fused tables are held. Smaller ones change scores a little."
    )
    tables_on_host: bool = setting(False, "Keep all fused tables on the host, even those that the GPU has room for.")
    shards: int | None = setting(
        None, "Spread fused tables over this many Ray actors, for a model that no node can hold.", least=1, most=1024
    )
    import_: tuple[str, ...] = setting((), "A module that registers operators which the model uses. Repeatable.")
    out_of_range: OutOfRange = setting(
        OutOfRange.REJECT, "What an id outside its table gets, unless the model's config file says; fallback is id 0."
    )
    unknown_features: UnknownFeatures = setting(
        UnknownFeatures.REJECT, "What to do with a feature that the model lacks, unless its config file says."
    )

    ray: str | None = setting(None, "Serve through Ray Serve: on a cluster of its own (local), or at this address.")
    min_replicas: int = setting(1, "The fewest replicas on Ray.", least=1)
    max_replicas: int | None = setting(None, "The most. By default what the cluster has room for at first.", least=1)

    default_model: str | None = setting(None, "The model that answers POST /predict where there are several.")
    poll_seconds: float = setting(2.0, "How often the repository is checked for changes.", least=0.01, most=86400)
    max_model_bytes: int | None = setting(
        None, "The most that all loaded versions may weigh. By default what the memory limit leaves.", least=1
    )

    max_body_bytes: int = setting(64 * 2**20, "The largest request body, before and after gunzip.", least=1)
    max_bodies_bytes: int = setting(2**30, "The most that all bodies in flight may take together.", least=1)
    max_rows: int = setting(100_000, "The most rows in a request.", least=1)
    max_ids: int = setting(32_000_000, "The most ids that a request may have looked up.", least=1)
    max_depth: int = setting(32, "The deepest nesting in a request body.", least=8, most=200)
    max_queue: int = setting(4096, "The most requests that may wait for an engine; more get 429.", least=1)

    target_ms: float = setting(
        1000.0,
        "The latency target. It sizes batches, and a request that would wait longer gets 429.",
        least=1,
        most=1e8,
    )
    batch_rows: int = setting(4096, "The most rows in a batch, whatever the target allows.", least=1)
    batch_ids: int = setting(1_048_576, "The most ids in a batch, whatever the target allows.", least=1)
    inline_ms: float = setting(
        5.0, "On a CPU, a batch expected to be quicker than this runs on the event loop, to save a thread hop.", least=0
    )

    stall_seconds: float = setting(10.0, "How long a caller may stall in sending or reading.", least=0.1, most=86400)
    hang_seconds: float = setting(
        30.0, "How long a batch may run before its process is restarted.", least=0.5, most=86400
    )
    lame_duck_seconds: float | None = setting(
        None,
        "How long after SIGTERM requests are still taken, while readiness already fails. By default 5 in Kubernetes.",
        least=0,
        most=86400,
    )
    drain_seconds: int = setting(25, "How long accepted requests may then take to finish.", least=1, most=86400)

    def __post_init__(self) -> None:
        for declared in fields(self):
            value = getattr(self, declared.name)
            if isinstance(declared.type, EnumType):
                choices = list(cast(Any, declared.type))
                if value not in choices:
                    raise ConfigError(f"{key_of(declared.name)} must be one of {', '.join(choices)}, not {value!r}")
                object.__setattr__(self, declared.name, choices[choices.index(value)])  # Python callers give a string
            elif problem := out_of_bounds(declared, value):
                raise ConfigError(f"{flag_of(declared.name)} ({variable_of(declared.name)}) {problem}")
        if self.shards and self.table_dtype is not TableDtype.EXACT:
            raise ConfigError("shards hold tables as exported: leave --table-dtype out, and use more --shards")
        if self.backend is BackendName.NATIVE and not self.native:
            raise ConfigError("give either --backend native or --no-native")
        if self.max_replicas and self.max_replicas < self.min_replicas:
            raise ConfigError("--max-replicas must be at least --min-replicas")
        if self.tls_key and not self.tls_cert:
            raise ConfigError("--tls-key needs --tls-cert")

"""Where a model's tables would go, on a GPU or on shards. Neither needs the hardware, or reads the tables."""

from serrate.cli.inspection import aligned
from serrate.core.host import size
from serrate.core.profile import read_profile
from serrate.core.report import Report
from serrate.engine.job import PrepareJob
from serrate.engine.placement import Memory, Placement
from serrate.engine.shards.placement import NODE_SHARE, bytes_of, place, place_on_nodes
from serrate.errors import LoadError
from serrate.repository.layout import PROFILE_SUFFIX
from serrate.serving.telemetry.logs import printable


def gpu_plan(job: PrepareJob, gpu_bytes: int) -> str:
    """For a GPU that holds nothing else. Raises a `SerrateError`."""
    report, path = _survey(job), job.archive.with_name(job.archive.stem + PROFILE_SUFFIX)
    profile, memory = read_profile(path) if path.exists() else None, Memory(gpu_bytes, gpu_bytes)
    if report.unfused_bytes > memory.room_for_weights:
        raise LoadError(f"it does not fit: the weights that are not fused tables need {size(report.unfused_bytes)}")
    placement = Placement.of(report, profile).within(Memory(0, 0) if job.settings.tables_on_host else memory)
    on_host = sum(each.bytes for each in placement.demands if each.name in placement.on_host)
    facts = [
        ("on the GPU", f"{size(placement.held_bytes)} of its {size(gpu_bytes)}"),
        ("on the host", f"{size(on_host)} of tables"),
        ("lookups", f"{placement.share_of_lookups:.0%} on the GPU, by {path.name if profile else 'the usual lengths'}"),
        *[("", "the stored items' values go on the GPU before any table, and are not counted here")] * job.has_items,
    ]
    tables = [
        (each.name, size(each.bytes), f"{each.lookups:.3g}", "GPU" if each.name in placement.on_gpu else "host")
        for each in placement.demands
    ]
    heading = "TABLE", "SIZE", "LOOKUPS IN A ROW", "PLACE"
    return "\n\n".join([aligned(facts), *[aligned([heading, *tables])] * bool(tables)])


def shard_plan(job: PrepareJob, node_memory: int) -> str:
    """Where the tables would go: on as many shards as the settings say, or else on the fewest that fit such nodes."""
    report, shards = _survey(job), job.settings.shards
    fused = {table.name: table for table in report.tables if table.fused}
    tables = list(fused.values())
    placed = place(tables, shards) if shards else place_on_nodes(tables, node_memory)
    if not placed:
        return f"There is nothing to shard, since no table is fused: {printable(report.reason)}"
    largest, sharded = max(map(bytes_of, placed)), sum(map(bytes_of, placed))
    verdict = "fits" if largest <= node_memory * NODE_SHARE else "does not fit"
    facts = [
        ("tables", f"{size(sharded)} with --shards {len(placed)}"),
        ("largest shard", f"{size(largest)}, which {verdict} in {NODE_SHARE:.0%} of a node of {size(node_memory)}"),
        ("each replica", f"{size(report.weight_bytes - sharded)} of other weights"),
    ]
    parts = [
        (
            *((str(shard), size(bytes_of(own))) if part is own[0] else ("", "")),
            part.table,
            "all" if part.rows == fused[part.table].rows else f"{part.first_row} to {part.first_row + part.rows - 1}",
            size(part.bytes),
        )
        for shard, own in enumerate(placed)
        for part in own
    ]
    return "\n\n".join([aligned(facts), aligned([("SHARD", "HOLDS", "TABLE", "ROWS", "SIZE"), *parts])])


def _survey(job: PrepareJob) -> Report:
    from serrate.compiler.writing import survey

    return survey(job)

"""Which items a revision ranks: those of its file and its deltas, or the columns of a next-item model's output."""

from collections.abc import Mapping, Sequence

from serrate.core.cache.entries import EntryRef
from serrate.core.config_files.model import ModelConfig
from serrate.core.items.stored import Items
from serrate.core.items.table import NumberedTable
from serrate.core.ranking import column_counts, rankable_outputs
from serrate.core.rules import NO_RULES, Rules
from serrate.core.signature import Signature
from serrate.repository.mapping import map_items
from serrate.repository.pipelines import RankingFacts

SPECIAL_IDS = 2  # that a table may have beyond its words or an output's columns, such as to pad and to mask


def items_of(
    config: ModelConfig, signature: Signature, rules: Rules, padding: Mapping[str, int], tables: Sequence[EntryRef]
) -> Items | None:
    """`padding` has each feature's `padding_idx`, `tables` are the file's and the deltas'. Raises `EntryMissing`."""
    key, counts = config.item_key(signature), column_counts(signature)
    files, names = tuple(map(map_items, tables)), tuple(entry.key for entry in tables)
    output = config.items.output if config.items else max(counts, key=counts.__getitem__, default=None)
    if output is None:
        return Items(files, names) if files else None
    count = counts[output]
    outputs = tuple(dict.fromkeys([output, *(name for name in counts if counts[name] == count)]))
    alike = [name for name, feature in signature.features.items() if 0 <= (feature.ids or 0) - count <= SPECIAL_IDS]
    padded = {name: int(own.pad_id) for name, own in rules.items() if own.pad}
    unused = frozenset(ids[name] for ids in (padding, padded) for name in ([key] if key else alike) if name in ids)
    if files:
        return Items(files, names, outputs, unused)
    own = rules.get(key, NO_RULES) if key else NO_RULES
    table = NumberedTable(key or "item", count, own.vocabulary, own.base == 16)
    return Items((table,), (f"{table.rows} columns",), outputs, unused, is_declared=key is not None)


def ranking_facts(items: Items | None, signature: Signature, rules: Rules) -> RankingFacts | None:
    if items is None:
        return None
    has_text_keys = items.is_declared and rules.get(items.key, NO_RULES).takes_words
    outputs = items.outputs or tuple(rankable_outputs(signature))
    return RankingFacts(outputs, has_text_keys, len(outputs) == 1 or bool(items.outputs and items.is_declared))

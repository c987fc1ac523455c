"""Given to `--import`, it has `--precision` apply to layers that are too narrow to gain by it, as MovieLens's are."""

from serrate.engine import precision

precision._MIN_PRODUCTS.update(dict.fromkeys(precision._MIN_PRODUCTS, 8))

import pytest

import serrate
from tests.repository.items import shop


@pytest.fixture(scope="session")
def archive(tmp_path_factory):
    example = shop.tensors([shop.USER | item for item in shop.ITEMS[:3]])
    return serrate.export(shop.model(), example, tmp_path_factory.mktemp("shop") / "model.pt2")


@pytest.fixture
def load(archive, tmp_path):
    def load(rules="", items=shop.ITEMS, **options):
        return serrate.load(shop.write_shop(archive, tmp_path, rules, items), **{"device": "cpu"} | options)

    return load

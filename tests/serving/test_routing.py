from collections import Counter

from serrate.serving.routing import pick_version

KEYS = [f"user-{number}".encode() for number in range(4000)]


def versions(shares, name="m"):
    return [pick_version(name, shares, key) for key in KEYS]


def test_keys_follow_the_shares_whatever_their_order():
    found = versions({"1": 0.7, "2": 0.2, "3": 0.1, "4": 0.0})
    assert found == versions({"4": 0.0, "3": 0.1, "2": 0.2, "1": 0.7})
    assert {version: round(count / len(KEYS), 1) for version, count in Counter(found).items()} == {
        "1": 0.7,
        "2": 0.2,
        "3": 0.1,
    }


def test_a_larger_weight_moves_keys_only_to_its_own_version():
    for before, after in [
        ({"1": 90, "2": 10}, {"1": 70, "2": 30}),
        ({"1": 5, "2": 1, "3": 4}, {"1": 5, "2": 6, "3": 4}),
    ]:
        assert {new for old, new in zip(versions(before), versions(after), strict=True) if old != new} == {"2"}


def test_two_models_canaries_are_independent():
    pairs = Counter(zip(*(versions({"1": 0.5, "2": 0.5}, name) for name in "ab"), strict=True))
    assert min(pairs.values()) > 0.22 * len(KEYS)

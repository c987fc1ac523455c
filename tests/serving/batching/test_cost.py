import math

import pytest

from serrate.serving.batching.cost import CostModel, Costs, SearchCosts


def fitted(seconds, sizes=((1, 10), (8, 20_000), (64, 300), (512, 100_000))):
    costs = Costs()
    for rows, ids in sizes:
        costs.record(rows, ids, seconds(rows, ids))
    return costs.line


def test_the_line_finds_the_cost_of_a_batch_a_row_and_an_id():
    assert fitted(lambda rows, ids: 2e-4 + 3e-5 * rows + 1e-8 * ids) == pytest.approx((2e-4, 3e-5, 1e-8))


def test_noise_never_makes_more_work_look_cheaper():
    line = fitted(lambda rows, _: 1e-3 - 1e-6 * rows)
    assert min(line) >= 0 < line.fixed


def test_two_sizes_say_too_little_to_limit_a_batch():
    assert fitted(lambda rows, _: rows, sizes=((1, 1), (64, 64))).budget(1.0) == (math.inf, math.inf)


@pytest.mark.parametrize(("fixed", "seconds"), [(1e-5, 0.01), (1e-3, 0.03), (0.1, 0.25)])
def test_a_batch_hides_its_fixed_cost_but_takes_a_quarter_of_the_target_at_most(fixed, seconds):
    assert CostModel(fixed, 1e-5, 1e-7).budget(1.0) == pytest.approx((seconds / 1e-5, seconds / 1e-7))


def test_each_bucket_has_its_own_cost_and_keeps_it_when_the_buckets_change():
    costs = Costs((32, 40, 48))
    costs.record(33, 0, 1.0)
    costs.record(48, 0, 2.0)
    assert [costs.expect(rows, 0) for rows in (40, 41)] == [1.0, 2.0]
    assert [costs.bucket_below(rows) for rows in (16, 39, 40, 48, 100)] == [16, 32, 40, 48, 100]
    costs.set_buckets((36, 64))
    assert [costs.expect(rows, 0) for rows in (36, 40)] == [1.0, 2.0]


def test_retrievals_share_a_pass_again_after_a_spell_of_narrow_filters():
    def run(batches, seconds):
        for _ in range(batches):
            users = min(64, costs.most_users(1.0))
            costs.record(users, 0, seconds(users))
        return users

    def unfiltered(users):
        return 0.03 + 0.003 * users

    costs = SearchCosts()
    for users in (1, 4, 16):
        costs.record(users, 0, unfiltered(users))
    assert run(50, unfiltered) >= 32
    for users in [1, 2, 4, 16, 32, 64] * 50:
        costs.record(users, 0, 0.004 * users)
    assert run(3, unfiltered) >= 32

from serrate.server.processes.restarts import HEALTHY_AFTER_SECONDS, LONGEST_PAUSE_SECONDS, Restarts


def test_the_first_restart_is_at_once_and_later_ones_wait_ever_longer_up_to_a_limit():
    restarts = Restarts()
    pauses = [restarts.note_exit() for _ in range(2000)]
    assert pauses[:4] == [0, 0.25, 0.75, 1.75]
    assert max(pauses) == pauses[-1] == LONGEST_PAUSE_SECONDS


def test_three_short_lives_are_hopeless_until_one_is_ready_again():
    restarts, verdicts = Restarts(), []
    for now in range(3):
        restarts.note_ready(now)
        restarts.note_exit()
        verdicts.append(restarts.hopeless)
    restarts.note_ready(3)
    assert [*verdicts, restarts.hopeless] == [False, False, True, False]


def test_a_long_life_wipes_the_slate_but_not_the_count():
    restarts = Restarts()
    for _ in range(5):
        restarts.note_exit()
    restarts.note_ready(100)
    restarts.note_ready(100 + HEALTHY_AFTER_SECONDS)
    assert (restarts.note_exit(), restarts.hopeless, restarts.total) == (0, False, 6)

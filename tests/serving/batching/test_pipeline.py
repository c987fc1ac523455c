from serrate.serving.batching.pipeline import Pipeline


def test_full_batches_go_ahead_up_to_the_depth():
    pipeline = Pipeline(3)
    for _ in range(3):
        assert pipeline.has_room(0, full=True)
        pipeline.launch(0, 10)
    assert not pipeline.has_room(1000, full=True)
    pipeline.finish(10)
    assert (pipeline.has_room(10, full=True), pipeline.seconds) == (True, 20)


def test_a_batch_that_could_grow_goes_just_in_time_to_keep_the_device_busy():
    pipeline = Pipeline(3)
    for _ in range(50):  # it learns that a launch takes 2
        assert pipeline.has_room(0, full=False)
        pipeline.launch(0, 10)
        pipeline.finish(0, lead=2)
    pipeline.launch(100, 10)  # on the device from 102 to 112
    assert [pipeline.has_room(now, full=False) for now in (109.9, 110.1)] == [False, True]
    pipeline.launch(110.1, 10)
    pipeline.finish(115, lead=2)  # late, so the second will end at 125
    assert [pipeline.has_room(now, full=False) for now in (122.9, 123.1)] == [False, True]

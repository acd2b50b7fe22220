import itertools
import os
import signal

import pytest
from moemix.common.errors import UserError
from moemix.common.workers import batched, map_ordered, write_missing


def test_results_keep_their_order_and_an_endless_input_is_read_lazily():
    results = list(itertools.islice(map_ordered(lambda n: (n * n, os.getpid()), itertools.count(), 2), 30))
    assert [square for square, _ in results] == [n * n for n in range(30)]
    assert os.getpid() not in {pid for _, pid in results}


def test_a_killed_worker_is_an_error_and_not_a_hang():
    with pytest.raises(UserError, match="worker was killed"):
        list(map_ordered(os._exit, [1, 1], 2))


def test_a_batch_ends_with_the_item_that_fills_it():
    assert list(batched([3, 1, 9, 0, 2], 4, int)) == [[3, 1], [9], [0, 2]]
    assert list(batched([4], 4, int)) == [[4]]


def test_only_missing_parts_are_written(tmp_path):
    paths = [tmp_path / name for name in "abc"]
    paths[1].write_text("old")
    write_missing(lambda text, path: path.write_text(text), ["1", "2", "3"], paths, "Writing", "B", len, 2)
    assert [path.read_text() for path in paths] == ["1", "old", "3"]


def test_ctrl_c_is_left_to_the_parent():
    """A mask is inherited, so it holds from a worker's first instruction."""

    def blocked(_):
        return signal.SIGINT in signal.pthread_sigmask(signal.SIG_BLOCK, [])

    assert list(map_ordered(blocked, range(9), 2)) == [True] * 9
    assert not blocked(None)

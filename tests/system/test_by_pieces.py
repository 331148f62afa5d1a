"""Threads share the pieces of a large file, and no piece or error is lost."""

import pytest

from tilework.executor.model_source import ModelSource
from tilework.system.background import PIECE, by_pieces


@pytest.mark.parametrize("size", [0, 1, PIECE, 100 * PIECE + 1])
def test_results_are_in_order(size):
    assert by_pieces(lambda start: start, size) == list(range(0, size, PIECE))


def test_an_error_in_any_thread_reaches_the_caller():
    with pytest.raises(ZeroDivisionError):
        by_pieces(lambda start: 1 / (start - 70 * PIECE), 100 * PIECE)


def test_a_digest_covers_every_piece_and_is_the_same_for_a_file_and_its_bytes(tmp_path):
    digests = set()
    for at in 0, PIECE, 2 * PIECE + 4:
        content = bytearray(2 * PIECE + 5)
        content[at] = 1
        (path := tmp_path / str(at)).write_bytes(content)
        digests |= {ModelSource.of(path).digest, ModelSource.of(content).digest}
    assert len(digests) == 3

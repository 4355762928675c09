import threading

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sdk import prefetch


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ahead")
    (folder / "large").write_bytes(bytes(prefetch.SMALL_FILE + 1))
    (folder / "small").write_bytes(b"")
    return [folder / "large", folder / "small", folder / "missing", None]


@given(st.lists(st.integers(0, 3), min_size=2, max_size=30), st.integers(1, 5))
def test_results_keep_their_order_and_only_large_files_go_a_little_ahead(files, kinds, ahead):
    items, begun = [files[kind] for kind in kinds], []

    def read(item):
        begun.append(item)
        return item, threading.current_thread() is threading.main_thread()

    for index, found in enumerate(prefetch.read_ahead(read, items, ahead)):
        assert found == (items[index], kinds[index] != 0)
        assert len(begun) <= index + ahead + prefetch.MOST_THREADS
    assert len(begun) == len(items)


def test_an_error_comes_in_its_turn(files):
    results = prefetch.read_ahead(lambda path: 1 / len(path.read_bytes()), [files[0], files[1], files[0]], 4)
    assert next(results) > 0
    with pytest.raises(ZeroDivisionError):
        next(results)

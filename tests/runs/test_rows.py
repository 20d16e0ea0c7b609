import multiprocessing
import os
import pickle
import signal
import tempfile

import numpy as np
import pyarrow as pa
import pytest
from datasets import Features, List, Value

from hf_rlft.data import streaming as rows
from hf_rlft.data.streaming import stream_to_dataset

COLUMNS = Features(numbers=List(Value("int64")))


def made(count, size=1):
    return ({"numbers": np.full(size, number)} for number in range(count))


@pytest.mark.skipif(os.name != "posix", reason="forks")
def test_a_killed_process_leaves_no_file(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))

    def killed_while_writing():
        yield from stream_to_dataset(made(300), COLUMNS)
        os.kill(os.getpid(), signal.SIGKILL)

    child = multiprocessing.get_context("fork").Process(
        target=stream_to_dataset, args=(killed_while_writing(), COLUMNS)
    )
    child.start()
    child.join()

    assert child.exitcode == -signal.SIGKILL and list(tmp_path.iterdir()) == []


def test_large_rows_are_written_as_they_come_and_then_mapped(monkeypatch):
    monkeypatch.setattr(rows, "_BATCH_BYTES", 16_000)
    before = pa.total_allocated_bytes()

    dataset = stream_to_dataset(made(6, size=1000), COLUMNS)

    assert [len(batch) for batch in dataset.data.to_batches()] == [2, 2, 2]
    assert pa.total_allocated_bytes() - before < 8000


def test_a_spawned_worker_can_be_sent_the_rows():
    dataset = stream_to_dataset(made(3), COLUMNS).select([2, 0])

    assert pickle.loads(pickle.dumps(dataset))[:] == {"numbers": [[2], [0]]}

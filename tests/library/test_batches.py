"""The loop that every job runs its batches in, on the simulated GPU."""

import pytest
import torch

from fsl_fast._utils import transfers
from fsl_fast._utils.batches import BatchRunner, GpuMemoryError, free_memory
from fsl_fast._utils.prefetch import decoding_threads
from fsl_fast._utils.transfers import require, to_device
from tests.simulated_gpu import CPU, GPU, memory, queue

ROWS = torch.arange(23_000.0).view(23, 1000)  # 4,000 bytes each


def runner(most, bytes_each=1, device=GPU):
    return BatchRunner(device, most, bytes_each, item="row", fix="take narrower rows")


def sums(rows):
    return (2 * to_device(rows, GPU)).sum(1)


def test_the_gpu_is_waited_for_only_after_the_last_batch(simulated):
    parts, results = zip(*runner(4).map(sums, ROWS.split(10)), strict=True)
    assert len(queue.stalls) == 1 and list(map(len, parts)) == [4, 4, 2, 4, 4, 2, 3]
    assert torch.cat(results).equal(2 * ROWS.sum(1)) and not any(result.is_pinned() for result in results)


def test_the_host_is_never_more_than_one_batch_ahead(simulated):
    queued = []
    results = runner(10).map(lambda rows: queued.append(rows) or sums(rows), [ROWS])
    assert [len(queued) for _ in results] == [2, 3, 3]


def test_a_cpu_is_not_run_ahead_and_its_memory_is_not_asked_for():
    queued = []
    results = runner(10, 2**60, CPU).map(queued.append, [ROWS])
    assert [len(queued) for _ in results] == [1, 2, 3]


@pytest.mark.parametrize(("free", "size"), [(10**6, 16), (128_000, 16), (127_999, 8), (20_000, 2), (10, 1)])
def test_a_batch_is_planned_to_take_at_most_half_the_free_memory(free, size, simulated):
    with memory.limited(free):
        assert runner(16, 4000).size == size


def test_what_pytorch_has_cached_counts_as_free(simulated, monkeypatch):
    with memory.limited(1000), monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "memory_reserved", lambda device: 700)
        patch.setattr(torch.cuda, "memory_allocated", lambda device: 200)
        assert free_memory(GPU) == 1500


@pytest.mark.parametrize(("free", "size", "refusals"), [(100_000, 11, 1), (50_000, 5, 2), (8_100, 1, 4)])
def test_running_out_halves_the_batch_and_each_row_comes_once(free, size, refusals, simulated):
    """The limits are tight enough that a retry would fail while the failed try's tensors were still held."""
    with memory.limited(free, reported=False):
        batches = runner(64)
        parts, results = zip(*batches.map(sums, [ROWS]), strict=True)
    assert (batches.size, memory.refusals) == (size, refusals)
    assert torch.cat(parts).equal(ROWS) and torch.cat(results).equal(2 * ROWS.sum(1))


def test_memory_that_goes_while_a_batch_is_under_way_loses_nothing(simulated):
    results = runner(6).map(sums, [ROWS])
    first = next(results)
    with memory.limited(20_000, reported=False):
        parts, results = zip(first, *results, strict=True)
    assert list(map(len, parts)) == [6, 6, *[1] * 11] and torch.cat(results).equal(2 * ROWS.sum(1))


def test_one_row_that_does_not_fit_is_an_error_that_names_the_fix(simulated):
    message = "even with one row at a time. Free some of it, take narrower rows, or use --device cpu"
    with memory.limited(5000, reported=False), pytest.raises(GpuMemoryError, match=message):
        list(runner(8).map(sums, [ROWS]))


@pytest.mark.parametrize("download", [True, False])
def test_a_failed_check_is_raised_in_place_of_its_own_batch(download, simulated):
    def checked(rows):
        require(to_device(rows, GPU).amax() < 10_000, ValueError("too large"))
        return sums(rows)

    results = runner(5).map(checked, [ROWS], download=download)
    assert [next(results)[1].is_cpu for _ in range(2)] == [download] * 2
    with pytest.raises(ValueError, match="too large"):
        next(results)
    assert queue.stalls == []
    with pytest.raises(ValueError, match="too large"):  # and at once outside a batch
        checked(ROWS)


def test_an_upload_leaves_its_source_free_and_a_huge_one_is_not_pinned(simulated, monkeypatch):
    source = torch.ones(3).pin_memory()
    uploaded = to_device(source, GPU)
    source.zero_()
    assert queue.stalls == [] and uploaded.tolist() == [1, 1, 1]
    monkeypatch.setattr(transfers, "MAX_PINNED", 11)
    assert to_device(source, GPU).is_cuda and queue.in_flight == []


def test_a_gpu_gets_every_core_for_decoding_and_processes_share_them(monkeypatch):
    monkeypatch.setattr("joblib.cpu_count", lambda: 48)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    assert (decoding_threads(GPU), decoding_threads(CPU)) == (48, 1)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    assert decoding_threads(GPU) == 12

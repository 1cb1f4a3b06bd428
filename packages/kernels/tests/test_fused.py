"""What is particular to the numba backend: its vectors, its threads and its cache."""

import errno
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import numba
import pytest
import torch
from numba.core import caching

from longshard import kernels
from longshard.kernels.fused import blocks, compiling, key_gradient, pointers, tasks, team
from tests.support.backends import NUMBA, mostly_slow
from tests.support.block_inputs import block_inputs, block_layer
from tests.support.dsa_inputs import SIZES, Size, dsa_layer, leaves, random_inputs, sized_inputs, with_gradients

STAGES = pytest.mark.parametrize("topk", [9, None], ids=["sparse", "dense"])


@pytest.fixture
def threads(monkeypatch):
    """Sets the number of threads, however small the work. Chunks are then a few queries long."""
    monkeypatch.setattr(tasks, "_WORK_PER_THREAD", 1)
    monkeypatch.setattr(key_gradient, "_BYTES_PER_THREAD", 1)
    return lambda count: monkeypatch.setattr(torch, "get_num_threads", lambda: count)


@pytest.fixture
def guarded(monkeypatch):
    """Fills the kernels' uninitialised memory with NaN, and checks that a margin around each buffer stays unwritten."""
    margins = []

    def empty(count, dtype, device):
        before, buffer, after = torch.full((count * dtype.itemsize + 2048,), 255, dtype=torch.uint8).tensor_split(
            [1024, -1024]
        )
        margins.extend([before, after])
        return buffer.view(dtype)

    allocator = SimpleNamespace(empty=empty, zeros=lambda *args, **options: empty(*args, **options).zero_())
    monkeypatch.setattr(pointers, "torch", allocator)
    yield
    assert (torch.cat(margins) == 255).all()


@pytest.mark.usefixtures("guarded")
@pytest.mark.parametrize("seed", mostly_slow(range(100), quick=range(20)))
def test_any_heads_widths_and_threads_match_the_reference(seed, threads):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    threads(rng.choice([1, 3]))
    key_heads = rng.choice([0, 0, 1, 3])
    widths = [rng.choice([1, 7, 16, 40, 96, 112]) for _ in range(4)]
    heads, rope, topk = rng.choice([1, 2, 3, 4, 9, 34, 70]), rng.choice([0, 4, 16]), rng.choice([1, 2, 9, 67, 140])
    size = Size(
        heads * max(1, key_heads), widths[0], rope, *widths[1:3], rng.randint(8, 13), widths[3], topk, key_heads
    )
    queries, keys = rng.randint(0, 20), rng.choice([0, 1, 30, 150, 400])
    x = sized_inputs(size, queries, keys, rng.choice(list(NUMBA.tolerances)))
    NUMBA.assert_conforms(x, topk=rng.choice([topk, None]), key_ranges=torch.randint(keys + 1, (queries, 2)).sort()[0])


@pytest.mark.usefixtures("guarded")
@STAGES
@pytest.mark.parametrize(
    "empty", ["query key", "value", "query key query_rope key_rope", "query_index key_index", "query_index weights"]
)
def test_a_width_or_the_indexer_heads_may_be_zero(empty, topk, threads):
    threads(3)
    x = random_inputs(70, batch=(), value=5, dtype=torch.float32)
    for name in empty.split():
        x[name] = x[name].narrow(1 if "weights" in empty else 2, 0, 0)
    NUMBA.assert_conforms(x, topk=topk)


@pytest.mark.usefixtures("guarded")
@pytest.mark.parametrize("topk", [1, 3, 20, 300])
@pytest.mark.parametrize("scores", ["few values", "rising", "falling", "equal", "NaN"])
def test_selection_is_exact_while_its_threshold_rises(scores, topk):
    keys, generator = 3000, torch.Generator().manual_seed(0)
    drawn = torch.randn(keys, generator=generator)
    key = {
        "few values": drawn.round(),
        "rising": drawn.sort()[0],
        "falling": -drawn.sort()[0],
        "equal": torch.ones(keys),
        "NaN": drawn.where(drawn < 2.5, torch.nan),
    }[scores]
    # The score is the key, or its negative.
    query, weights = torch.tensor([1.0, -1.0]).expand(4, 2)[..., None], torch.tensor([[1.0, -1.0], [-1.0, 1.0]] * 2)
    options = {"topk": topk, "key_ranges": torch.tensor([[0, keys], [0, keys], [77, 2001], [5, 5 + topk + 1]])}
    found, expected = (
        kernels.lightning_indexer(query, key[:, None, None], weights, backend=backend, **options)
        for backend in ("numba", "reference")
    )
    assert torch.equal(found, expected)


def test_the_target_keeps_the_gaps_and_the_order_of_the_indices():
    x, indices = random_inputs(9, 40, batch=(), dtype=torch.float32), torch.rand(9, 1, 40).argsort()[..., :21]
    indices[torch.rand(indices.shape) < 0.4] = -1

    def results(backend):
        t = leaves(x)
        options, rope = {"scale": 0.3, "backend": backend}, (t["query_rope"], t["key_rope"])
        output, *stats, target = kernels.sparse_attention(
            t["query"], t["key"], t["key"], indices, *rope, return_target=True, **options
        )
        index = t["query_index"], t["key_index"], t["weights"]
        loss = kernels.sparse_indexer_loss(t["query"], t["key"], *index, indices, *stats, *rope, **options)
        return with_gradients({"output": output, "target": target, "loss": loss}, t)

    torch.testing.assert_close(results("numba"), results("reference"), rtol=1e-4, atol=1e-5)


def test_the_gradient_is_right_for_a_target_that_does_not_sum_to_one():
    x, indices = leaves(random_inputs(9, batch=(), dtype=torch.float32)), torch.arange(5).expand(9, 1, 5)
    index, stats, target = (x["query_index"], x["key_index"], x["weights"]), torch.ones(2, 1, 9, 6), torch.rand(9, 1, 5)
    losses = (
        kernels.sparse_indexer_loss(x["query"], x["key"], *index, indices, *stats, scale=1, target=target, backend=name)
        for name in ("numba", "reference")
    )
    torch.testing.assert_close(*(torch.autograd.grad(loss, index) for loss in losses), rtol=1e-4, atol=1e-4)


@STAGES
@pytest.mark.parametrize("dtype", NUMBA.tolerances, ids=str)
def test_strides_change_nothing(dtype, topk):
    x = random_inputs(30, batch=(), key_heads=2, value=5, dtype=dtype)
    strided = {name: torch.stack([tensor, tensor], -1)[..., 0].requires_grad_() for name, tensor in x.items()}
    strided["query"] = x["query"].transpose(0, 1).contiguous().transpose(0, 1).requires_grad_()
    found = with_gradients(dsa_layer(kernels, strided, topk=topk, backend="numba"), strided)
    torch.testing.assert_close(found, NUMBA.run(x, topk=topk), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_is_read_exactly_and_rounded_as_torch_does(dtype):
    x = {name: tensor.to(dtype) for name, tensor in sized_inputs(SIZES["smollm2"], 40, 40, torch.float32).items()}

    def output(tensors):
        indices = torch.arange(40).expand(40, 1, 40)
        return kernels.sparse_attention(tensors["query"], tensors["key"], tensors["value"], indices, scale=0.3)[0]

    assert torch.equal(output(x), output({name: tensor.float() for name, tensor in x.items()}).to(dtype))


@pytest.mark.parametrize("dtype", NUMBA.tolerances, ids=str)
def test_a_nan_reaches_the_queries_that_select_it_and_no_others(dtype):
    x = random_inputs(2, 4, batch=(), dtype=dtype)
    x["key"][0] = torch.nan
    indices = torch.tensor([[[0, 2, -1]], [[1, 2, -1]]])
    output = kernels.sparse_attention(x["query"], x["key"], x["key"], indices, scale=1.0, backend="numba")[0]
    assert output[0].isnan().all()
    assert output[1].isfinite().all()


def test_a_query_past_two_to_the_31_elements_is_reached():
    # Only the pages that are touched take memory.
    x, storage = random_inputs(2, 5, batch=(), dtype=torch.bfloat16), torch.empty(2**31 + 200, dtype=torch.bfloat16)
    far = storage.as_strided(x["query"].shape, (2**31 + 100, 10, 1)).copy_(x["query"])
    indices = torch.arange(5).expand(2, 1, 5)
    outputs = (
        kernels.sparse_attention(query, x["key"], x["key"], indices, scale=1.0)[0] for query in (far, x["query"])
    )
    assert torch.equal(*outputs)


@STAGES
@pytest.mark.parametrize("count", [2, 5, 16])
def test_the_number_of_threads_changes_no_bit(topk, count, threads):
    x = random_inputs(450, key_heads=2, value=5, dtype=torch.float32)
    threads(1)
    expected = NUMBA.run(x, topk=topk)
    threads(count)
    torch.testing.assert_close(NUMBA.run(x, topk=topk), expected, rtol=0, atol=0)


@pytest.mark.usefixtures("guarded")
@pytest.mark.parametrize("seed", mostly_slow(range(100), quick=range(20)))
def test_blocks_of_any_heads_widths_and_threads_match_the_reference(seed, threads, monkeypatch):
    rng = random.Random(seed)
    torch.manual_seed(seed)
    threads(rng.choice([1, 3]))
    monkeypatch.setattr(blocks, "_MAX_PAIRS", rng.choice([7, 512]))
    queries, keys = rng.randint(0, 90), rng.choice([0, 3, 30, 150, 600])
    shapes = {"group": rng.choice([1, 3, 4, 70]), "widths": rng.choices([0, 1, 7, 16, 40, 112], k=3)}
    x = block_inputs(queries, keys, key_heads=rng.choice([1, 3]), dtype=rng.choice(list(NUMBA.tolerances)), **shapes)
    ranges = torch.randint(keys + 1, (queries, 2)).sort().values
    ranges[rng.randint(0, queries) :, 0] = 0
    budget = {"block_size": rng.choice([1, 3, 16, 128, 300]), "blocks": rng.choice([None, 2, 3, 9, 40])}
    NUMBA.assert_conforms(x, block_layer, key_ranges=ranges, local_blocks=rng.randint(0, 2), **budget)


@pytest.mark.parametrize("selected", [3, None], ids=["sparse", "warm-up"])
@pytest.mark.parametrize("window", [450, 100], ids=["documents", "overlapping blocks"])
@pytest.mark.parametrize("count", [2, 5, 16])
def test_the_number_of_threads_changes_no_bit_with_blocks(selected, window, count, threads, monkeypatch):
    monkeypatch.setattr(blocks, "_MAX_PAIRS", 60)
    x, ends = block_inputs(450, batch=(2,), dtype=torch.float32), torch.arange(1, 451)
    ranges = torch.stack([torch.maximum((ends > 130) * 130, ends - window), ends], 1)
    threads(1)
    expected = NUMBA.run(x, block_layer, block_size=16, blocks=selected, key_ranges=ranges)
    threads(count)
    found = NUMBA.run(x, block_layer, block_size=16, blocks=selected, key_ranges=ranges)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.usefixtures("guarded")
def test_unchecked_blocks_outside_the_keys_are_never_read():
    x = block_inputs(1, 8, key_heads=1, dtype=torch.float32)
    options = {"block_size": 4, "scale": 1.0, "key_ranges": torch.tensor([[0, 8]]), "backend": "numba"}
    found, expected = (
        kernels.block_attention(x["query"], x["key"], x["value"], torch.tensor([[row]]), check_indices=False, **options)
        for row in ([-9, 4, 8, 2**30], [4])
    )
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@STAGES
def test_many_tiles_of_documents_and_distant_runs_match_the_reference(topk, threads):
    threads(3)
    runs = [
        (0, range(1, 150)),
        (200, range(201, 206)),
        (210, range(210, 211)),
        (210, range(600, 700)),
        (0, range(90, 99)),
    ]
    ranges = torch.tensor([(start, end) for start, ends in runs for end in ends])
    NUMBA.assert_conforms(
        random_inputs(len(ranges), 700, key_heads=2, dtype=torch.float32), topk=topk, key_ranges=ranges
    )


def test_several_threads_may_call_at_once(threads):
    threads(3)
    x = random_inputs(100, dtype=torch.float32)
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(lambda _: NUMBA.run(x, topk=20), range(8)):
            torch.testing.assert_close(found, NUMBA.run(x, topk=20), rtol=0, atol=0)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_process_works_on_one_thread(threads):
    threads(2)
    x = random_inputs(12, batch=(), dtype=torch.float32)

    def select():
        return kernels.lightning_indexer(x["query_index"], x["key_index"], x["weights"], topk=3)

    def in_child():
        torch.set_num_threads(1)  # torch's threads, which the kernels share, do not survive a fork
        threads(1)
        os._exit(0 if torch.equal(select(), expected) else 1)

    expected, child = select(), multiprocessing.get_context("fork").Process(target=in_child)
    child.start()
    child.join()
    assert child.exitcode == 0


def test_ctrl_c_ends_a_long_call_and_its_threads(threads, request):
    # A job that a shell starts in the background ignores SIGINT.
    inherited = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, inherited))
    threads(2)
    x = random_inputs(20, dtype=torch.float32)
    expected = NUMBA.run(x, topk=4)
    # This would take many minutes.
    query, weights = torch.ones(1, 1, 64).expand(2**20, 1, 64), torch.ones(2**20, 1)
    threading.Timer(1, signal.raise_signal, [signal.SIGINT]).start()
    with pytest.raises(KeyboardInterrupt):
        kernels.lightning_indexer(query, query, weights, topk=1, backend="numba")
    torch.testing.assert_close(NUMBA.run(x, topk=4), expected, rtol=0, atol=0)


def test_a_thread_without_a_task_gets_no_memory():
    workspaces = []
    tasks.run_tasks(compiling.kernel(lambda _tasks: True), 2, 64, lambda: workspaces.append(1) or ())
    assert len(workspaces) == 2


def test_each_helper_runs_on_a_thread_of_its_own():
    together, seen = threading.Barrier(3, timeout=60), set()

    def job():
        together.wait()
        seen.add(threading.get_ident())

    team.run_together(job, [job, job])
    assert len(seen) == 3


def test_without_openmp_the_calling_thread_does_all_the_work(threads, monkeypatch):
    threads(3)
    x = random_inputs(100, dtype=torch.float32)
    expected = NUMBA.run(x, topk=20)
    monkeypatch.setattr(team, "_PARALLEL", None)
    torch.testing.assert_close(NUMBA.run(x, topk=20), expected, rtol=0, atol=0)


def test_an_error_on_another_thread_is_raised(monkeypatch):
    started = threading.Event()

    def entry(_tasks):
        if threading.current_thread() is threading.main_thread():
            return started.wait(60)
        started.set()
        raise MemoryError

    monkeypatch.setitem(tasks._ENTRY_POINTS, "kernel", entry)
    with pytest.raises(MemoryError):
        tasks.run_tasks("kernel", 2, 2, tuple)


def test_calls_get_shorter_when_tasks_get_slower(monkeypatch):
    """A Ctrl-C is seen only between calls, and a causal sequence begins with its cheapest queries."""
    seconds = []

    def entry(work):
        seconds.append(work.quota * (1e-6 if len(seconds) < 3 else 0.01))
        return len(seconds) == 6

    monkeypatch.setitem(tasks._ENTRY_POINTS, "kernel", entry)
    monkeypatch.setattr(tasks, "time", SimpleNamespace(perf_counter=lambda: sum(seconds)))
    tasks.run_tasks("kernel", 10**6, 1, tuple)
    assert seconds[-1] < 0.2


@pytest.mark.parametrize(("dtype", "backend"), [(torch.float32, "numba"), (torch.float64, "torch")], ids=str)
def test_it_is_the_default_except_in_fp64(dtype, backend):
    dsa_layer(kernels, sized_inputs(Size(5, 24, 8, 0, 0, 3, 11, 2), 4, 4, dtype), topk=2)
    assert [each.backend for each in kernels.backend_choices()[-3:]] == [backend] * 3


def python(*arguments, **variables):
    result = subprocess.run([sys.executable, *arguments], env=os.environ | variables, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


SELECT = """
import torch
from longshard import kernels
kernels.lightning_indexer(torch.ones(3, 1, 2), torch.ones(3, 1, 2), torch.ones(3, 1), topk=2)
print(kernels.backend_choices()[0].reason)
"""


def test_a_kernel_runs_where_no_folder_can_cache_it(monkeypatch):
    def refuse(_locator):
        raise PermissionError

    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", refuse)
    assert compiling.kernel(lambda number: number > 1)(2)


@pytest.mark.parametrize("fault", ["full disk", "empty file", "damaged file"])
def test_a_kernel_runs_when_its_cache_fails(fault, monkeypatch, tmp_path):
    def kernel():
        return compiling.kernel(lambda number: number > 1)

    def refuse(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    if fault == "full disk":
        monkeypatch.setattr(caching.IndexDataCacheFile, "save", refuse)
    else:
        kernel()(2)
        (path,) = tmp_path.rglob("*.nbc")
        path.write_bytes(path.read_bytes()[: 0 if fault == "empty file" else 100])
    assert compiling.entry_point(kernel(), 2)(2)


def test_a_kernel_says_when_it_is_compiled_and_not_when_it_is_cached(monkeypatch, tmp_path, caplog):
    monkeypatch.setattr(numba.config, "CACHE_DIR", str(tmp_path))
    with caplog.at_level("INFO", "longshard.kernels.compiling"):
        for _ in range(2):
            compiling.entry_point(compiling.kernel(lambda number: number > 1), 2)
    assert [message.split(" for ")[0] for message in caplog.messages] == ["Compiling a kernel"]


AT_EXIT = """
import atexit, torch
from longshard import kernels
torch.set_num_threads(2)
x = torch.ones(2000, 1, 8)
select = lambda: kernels.lightning_indexer(x, x, x[..., 0], topk=2, backend="numba")
atexit.register(lambda expected: print(torch.equal(select(), expected)), select())
"""


@pytest.fixture(scope="module")
def second_process():
    """What `AT_EXIT` prints, with Numba's cache log, once this process has compiled the kernel."""
    x = torch.ones(3, 1, 2)
    kernels.lightning_indexer(x, x, x[..., 0], topk=2, backend="numba")
    return python("-c", AT_EXIT, NUMBA_DEBUG_CACHE="1")


def test_a_second_process_compiles_nothing(second_process):
    assert ("data loaded" in second_process, "data saved" in second_process) == (True, False)


def test_a_call_works_while_the_interpreter_exits(second_process):
    assert second_process.splitlines()[-1] == "True"


def test_without_numba_torch_takes_over():
    assert "not installed" in python("-c", f"import sys; sys.modules['numba'] = None\n{SELECT}")


@pytest.mark.slow
@pytest.mark.skipif(compiling.LANES == 8, reason="the other tests already run with vectors of 8 values")
def test_the_kernels_match_the_reference_with_the_vectors_of_avx2():
    features = "+avx,+avx2,+fma,+f16c,+bmi,+popcnt"
    tests = "any_heads or may_be_zero or real_models or selection_is_exact or half_precision"
    files = [__file__, Path(__file__).with_name("conformance"), "--backend", "numba"]
    python("-m", "pytest", *files, "-k", tests, NUMBA_CPU_NAME="haswell", NUMBA_CPU_FEATURES=features)

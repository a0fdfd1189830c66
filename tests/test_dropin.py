"""safecoll stands in for torch.distributed: names, signatures, types and unusual arguments."""

import gc
import inspect
import logging
import pickle
import sys
import typing
import weakref
from unittest import mock

import pytest
import torch
import torch.distributed as torch_dist
from torch import ones, zeros
from torch.distributed import distributed_c10d
from torch.overrides import TorchFunctionMode

import safecoll as dist
from tests.programs import python, run
from tests.ranks import on_ranks

OWN_NAMES = {
    "configure",
    "watch",
    "MismatchError",
    "LostRankError",
    "StallError",
    "patch",
    "unpatch",
    "is_patched",
    "is_watching",
    "functional",
    "Report",
}
OWN_NAMES |= {"setup", "is_main", "assert_same", "assert_distinct", "DivergenceError"}
OWN_NAMES |= {"run_on_main", "main_first", "any_rank", "all_ranks", "in_lockstep"}
TORCH_NAMES = {name for name in vars(torch_dist) if not name.startswith("_")}
REPLACED = sorted(name for name in TORCH_NAMES if getattr(dist, name) is not vars(torch_dist)[name])


def test_every_public_name_is_there_and_no_stray_one():
    assert {name for name in dir(dist) if not name.startswith("_")} - {
        *TORCH_NAMES,
        "testing",
    } == OWN_NAMES
    assert {"all_reduce", "barrier", "P2POp", "batch_isend_irecv"} < set(REPLACED)


@pytest.mark.parametrize("name", REPLACED)
def test_signatures_extend_torchs(name):
    ours = inspect.signature(
        getattr(dist, name).__init__ if name == "P2POp" else getattr(dist, name)
    )
    theirs = inspect.signature(
        torch_dist.P2POp.__init__ if name == "P2POp" else vars(torch_dist)[name]
    )
    order = list(ours.parameters)
    for position, parameter in enumerate(theirs.parameters.values()):
        if parameter.name not in order:
            assert parameter.kind is parameter.KEYWORD_ONLY and "kwargs" in order
            continue
        assert parameter.kind is parameter.KEYWORD_ONLY or order[position] == parameter.name
        # Torch 2.4 spells the default root 0, and later versions None, which means 0.
        default = None if parameter.name in ("src", "dst") else parameter.default
        assert default is parameter.empty or ours.parameters[parameter.name].default == default
    assert pickle.loads(pickle.dumps(getattr(dist, name))) is getattr(dist, name)


def test_submodules_and_private_names_are_torchs():
    import torch.distributed.launcher

    assert dist.launcher is torch.distributed.launcher
    assert dist._coalescing_manager is torch_dist._coalescing_manager
    with pytest.raises(AttributeError, match="no attribute 'al_reduce'"):
        _ = dist.al_reduce


def test_importing_changes_nothing():
    python("""
        import os, sys, torch, torch.distributed as d
        def state():
            return (dict(vars(d)), dict(vars(d.distributed_c10d)), torch.cuda.is_initialized(),
                    set(torch._C._dispatch_get_all_op_names()), set(sys._current_frames()),
                    'torch._dynamo' in sys.modules)
        before = state()
        import safecoll
        assert all(old == new for old, new in zip(before, state()))
    """)


def test_import_works_without_torch_distributed():
    python("""
        import sys, torch
        # What a build with USE_DISTRIBUTED=0 looks like.
        del torch._C._c10d_init, torch._C._distributed_c10d
        for name in [n for n in sys.modules if n.startswith('torch.distributed')]:
            del sys.modules[name]
        sys.modules['torch._C._distributed_c10d'] = None
        import torch.distributed, safecoll
        assert not safecoll.is_available() and not hasattr(safecoll, 'all_reduce')
    """)


@pytest.mark.slow
def test_mypy_sees_every_name_and_our_signatures(tmp_path):
    pytest.importorskip("mypy")
    incidental = {"Enum", "timedelta"}  # Torch merely imports these, like the modules.
    names = [
        n for n in TORCH_NAMES - incidental if not issubclass(type(getattr(dist, n)), type(torch))
    ]
    lines = ["import torch, safecoll as dist", *(f"dist.{name}" for name in sorted(names))]
    lines += ["dist.all_reduce(torch.ones(1), 'mean', async_op=True, out=torch.ones(1)).wait()"]
    lines += ["dist.all_reduce(torch.ones(1), out=3)", "dist.al_reduce"]
    (program := tmp_path / "program.py").write_text("\n".join(lines))
    report = run([sys.executable, "-m", "mypy", program], status=1, timeout=280).splitlines()
    assert [lines[int(line.split(":")[1]) - 1] for line in report if ": error:" in line] == lines[
        -2:
    ]


def safe_calls(rank):
    t, pair, four = ones(2), [ones(2), ones(2)], ones(4)
    return [
        ("all_reduce", t, "mean" if torch.__version__ >= "2.8" else "max"),
        ("all_reduce", torch.nn.Parameter(ones(2))),
        ("broadcast", t, 0),
        ("all_gather", pair, t),
        ("all_gather", pair, pair[rank]),
        ("all_gather_into_tensor", four, t),
        ("all_gather_into_tensor", four, four.chunk(2)[rank]),
        ("gather", t, None if rank else pair),
        ("scatter", t, None if rank else pair),
        ("all_to_all_single", t, ones(2)),
        ("all_to_all_single", t, ones(2), [1, 1], [1, 1]),
        ("recv" if rank else "send", t, 1 - rank),
        ("barrier",),
    ]


@on_ranks(2)
def test_safe_arguments_skip_torchs_wrappers_and_staging(rank):
    with mock.patch(
        "safecoll._core.collectives.call.Call.__init__", side_effect=AssertionError
    ) as staged:
        for name, *args in safe_calls(rank):
            with mock.patch.object(distributed_c10d, name) as wrapper, torch.no_grad():
                getattr(dist, name)(*args)
            assert not wrapper.called
    assert not staged.called


@on_ranks(2)
def test_only_a_copy_is_logged_with_its_reason_and_line(rank):
    logger, lines = logging.getLogger("safecoll"), []
    handler = logging.Handler()
    handler.emit = lambda record: lines.append(record.getMessage())
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        with torch.device("cpu"):  # A mode sends safe arguments down the slow path too.
            for name, *args in safe_calls(rank):
                getattr(dist, name)(*args)
        dist.all_gather([zeros(2), zeros(2, 2)[:, 0]], ones(2))
        line = inspect.currentframe().f_lineno - 1
    finally:
        logger.removeHandler(handler)
        logger.setLevel(logging.NOTSET)
    [logged] = lines
    assert logged.startswith("all_gather copied tensor_list[1] (torch.float32, [2]) because its")
    assert f"strides are (2,), at {__file__}:{line} in" in logged


@on_ranks(2, 3)
def test_a_plain_rank_meets_a_safecoll_rank_wherever_torch_is_right(rank, size):
    module = dist if rank else torch_dist

    def tensor(value, length=2):
        return torch.full((length, 2), float(value))[:, 0] if rank else ones(length) * value

    def each():
        return [tensor(index) for index in range(size)]

    total, t = size * (size - 1) / 2, tensor(rank)
    module.all_reduce(t)
    assert t.tolist() == [total] * 2
    module.reduce(t := tensor(rank), 1)
    assert rank != 1 or t.tolist() == [total] * 2
    module.all_gather(outputs := [tensor(-1) for _ in range(size)], tensor(rank))
    assert torch.stack(outputs).equal(torch.stack(each()))
    module.all_gather_into_tensor(t := tensor(-1, 2 * size), tensor(rank))
    assert t.equal(torch.cat(each()))
    module.scatter(t := tensor(-1), each() if rank == 1 else None, 1)
    assert t.tolist() == [rank] * 2
    module.reduce_scatter_tensor(t := tensor(-1), tensor(rank, 2 * size))
    assert t.tolist() == [total] * 2
    module.all_to_all_single(t := tensor(-1, 2 * size), tensor(rank, 2 * size))
    assert t.equal(torch.cat(each()))
    module.barrier()
    if torch.__version__ >= "2.8":
        module.all_reduce(t := tensor(rank), dist.ReduceOp.AVG)
        assert t.tolist() == [total / size] * 2
        module.reduce_scatter(t := tensor(-1), each())
        assert t.tolist() == [rank * size] * 2
    if torch.__version__ >= "2.13":
        module.all_to_all(outputs := [tensor(-1) for _ in range(size)], [tensor(rank)] * size)
        assert torch.stack(outputs).equal(torch.stack(each()))


class Recording(TorchFunctionMode):
    def __init__(self):
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.seen.append(function.__name__)
        return function(*args, **kwargs or {})


class Tagged(torch.Tensor):
    pass


@on_ranks(2)
def test_modes_and_subclasses_reach_torchs_function_and_stay_safe():
    matrix, tagged = ones(2, 2), ones(2, 2).as_subclass(Tagged)
    with Recording() as plain:
        torch_dist.all_reduce(ones(1))
    with Recording() as mode:
        dist.all_reduce(ones(1))
        dist.all_reduce(matrix[:, 0])
    dist.all_reduce(tagged[:, 0])
    assert mode.seen.count("all_reduce") == 2 * plain.seen.count("all_reduce")
    assert matrix.tolist() == tagged.tolist() == [[2, 1], [2, 1]]


def assert_works_under_torch_func(device):
    def loss(x, step):
        dist.all_reduce(total := (x.detach() * 2).repeat_interleave(step)[::step])
        return (x * total).sum()

    x = torch.ones(2, device=device)
    for step in (1, 2):
        assert torch.func.grad(loss)(x, step).tolist() == [4, 4]
        assert torch.func.functionalize(loss)(x, step).item() == 8


@on_ranks(2)
def test_calls_inside_torch_func():
    assert_works_under_torch_func("cpu")


@on_ranks(2)
def test_sparse_tensors_are_reduced(rank):
    for op, expected in (("sum", [4, 4]), ("avg", [2, 2])):
        sparse = (torch.eye(2)[rank] * 4).to_sparse()
        dist.all_reduce(sparse, op)
        assert sparse.to_dense().tolist() == expected


@pytest.mark.skipif(torch.__version__ < "2.16", reason="config= is new in torch 2.16")
@on_ranks(1)
def test_newer_keywords_are_forwarded():
    with mock.patch.object(distributed_c10d, "all_reduce", wraps=torch_dist.all_reduce) as spy:
        spy.__signature__ = inspect.signature(torch_dist.all_reduce)
        dist.all_reduce(ones(1), config=None)
    assert spy.call_args.kwargs["config"] is None


@on_ranks(2)
def test_a_group_with_one_backend_per_device(rank, join):
    join("cpu:gloo")
    value = ones(2, 2) * rank
    dist.all_reduce(value[:, 0], "mean")
    dist.barrier()
    assert value[:, 0].tolist() == [0.5, 0.5]


@on_ranks(1)
def test_a_tensor_on_a_device_that_the_group_lacks_is_refused(join):
    join("cuda:gloo")
    with pytest.raises(ValueError, match="tensor is on cpu, but the group has a backend only for"):
        dist.all_reduce(ones(1))


@on_ranks(1)
def test_a_destroyed_group_is_not_kept_alive(join):
    join()
    dist.all_reduce(ones(1))
    dist.barrier()
    group = weakref.ref(dist.group.WORLD)
    dist.destroy_process_group()
    gc.collect()
    assert group() is None
    with pytest.raises(ValueError, match="not been initialized"):
        dist.all_reduce(ones(1))


@on_ranks(1)
def test_the_fake_backend_and_meta_tensors_pass_through(join):
    from torch.testing._internal.distributed.fake_pg import FakeStore

    dist.init_process_group("fake", store=FakeStore(), rank=1, world_size=4)
    takes_meta = torch._C._dispatch_has_kernel_for_dispatch_key("c10d::_allgather_base_", "Meta")
    for device in ("cpu", "meta") if takes_meta else ("cpu",):
        whole = ones(4, 2, device=device)
        dist.all_gather_into_tensor(whole.t(), ones(2, device=device))
        assert dist.all_reduce(whole, async_op=True).wait()
    assert dist.barrier() is None


@on_ranks(2)
def test_torchs_detail_mode(rank, join):
    dist.set_debug_level(dist.DebugLevel.DETAIL)
    join()
    matrix, part = ones(2, 2), zeros(1)
    dist.all_reduce(matrix[:, 0])
    dist.all_reduce(matrix)
    dist.reduce_scatter_tensor(part, matrix[0], async_op=True).wait()
    dist.barrier()
    assert part.item() == [8, 4][rank]


@on_ranks(2)
def test_a_group_used_without_torchs_registry(rank, join, tmp_path):
    store = dist.FileStore(str(tmp_path / "store"), 2)
    group, matrix = dist.ProcessGroupGloo(store, rank, 2), ones(2, 2)
    dist.all_reduce(matrix[:, 0], "mean", group, out=matrix[:, 1])
    dist.all_reduce(matrix[:, 0], group=group)
    assert matrix.tolist() == [[2, 1], [2, 1]]


def test_type_hints_resolve():
    public = [getattr(dist, name) for name in {*REPLACED, *OWN_NAMES} - {"functional"}]
    public += [getattr(dist.functional, name) for name in dist.functional.__all__]
    for each in public:
        is_built_here = isinstance(each, type) and "__init__" in vars(each)
        assert typing.get_type_hints(each.__init__ if is_built_here else each), each
    assert "backend" in typing.get_type_hints(dist.init_process_group)


def test_settings_and_ops_may_be_typed_in_any_case_and_with_spaces():
    python(
        """
        import torch, safecoll
        from safecoll._core.settings import settings
        assert (settings.checks, settings.stall_after, settings.nccl) == ("strict", 5, "auto")
        safecoll.configure(nccl=" Direct", sync_device="OFF ")
        assert (settings.nccl, settings.sync_device) == ("direct", False)
        assert safecoll.functional.all_reduce(torch.tensor(3), " Mean ").is_floating_point()
        """,
        env={"SAFECOLL_CHECKS": " Strict ", "SAFECOLL_STALL_AFTER": " 5", "SAFECOLL_NCCL": " "},
    )

"""What psrpc/torch/private.py needs of PyTorch. If one of these fails, a release has changed a private name."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.overrides import TorchFunctionMode

from psrpc.torch import private


def changed(name):
    return f"PyTorch {torch.__version__} has changed {name}; adapt psrpc/torch/private.py"


def in_backward(function, leaf):
    """A result whose backward pass calls `function`, just before it reaches `leaf`."""
    (result := leaf * 2).register_hook(lambda _: function(result.grad_fn.next_functions[0][0]))
    return result


class Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.arguments = {}

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.arguments[func.__name__] = args
        return func(*args, **kwargs or {})


def test_each_backward_pass_has_a_number():
    assert hasattr(torch._C, "_current_graph_task_id"), changed("_current_graph_task_id")
    numbers, leaf = [], torch.ones(1, requires_grad=True)
    for _ in range(2):
        sum(
            in_backward(lambda _: numbers.append(torch._C._current_graph_task_id()), leaf) for _ in range(2)
        ).backward()
    assert numbers[0] == numbers[1] != numbers[2] == numbers[3], changed("_current_graph_task_id")


def test_a_pass_ends_after_the_callbacks_that_it_has_queued():
    engine = getattr(torch.autograd.Variable, "_execution_engine", None)
    assert hasattr(engine, "queue_callback"), changed("_execution_engine.queue_callback")
    events = []

    def hook(_):
        private.Passes().current(nn.Identity, lambda _: events.append("end"))
        engine.queue_callback(lambda: events.append("other"))

    in_backward(hook, torch.ones(1, requires_grad=True)).backward()
    assert events == ["other", "end"], changed("_execution_engine.queue_callback")


def test_the_engine_tells_whether_it_will_accumulate():
    assert hasattr(torch._C, "_will_engine_execute_node"), changed("_will_engine_execute_node")
    answers, leaf = [], torch.ones(1, requires_grad=True)

    def result():
        return in_backward(lambda node: answers.append(private.will_accumulate(node)), leaf)

    result().backward()
    result().backward(inputs=[leaf])
    torch.autograd.grad(result(), leaf)
    assert answers == [True, True, False], changed("_will_engine_execute_node")


def test_a_scaler_unscales_with_one_function():
    weight, scaler = nn.Parameter(torch.ones(1)), torch.amp.GradScaler("cpu", init_scale=4)
    optimizer = torch.optim.SGD([weight])
    scaler.scale(weight).backward()
    with Calls() as calls:
        scaler.unscale_(optimizer)
    assert private.UNSCALE in calls.arguments, changed(private.UNSCALE)
    (grad,), found_inf, factor = calls.arguments[private.UNSCALE]
    assert (grad is weight.grad, found_inf.item(), factor.item()) == (True, 0, 0.25), changed(private.UNSCALE)


def test_tools_that_take_lists_call_the_functions_that_are_known():
    (weight := nn.Parameter(torch.ones(1))).backward()
    with Calls() as calls:
        nn.utils.clip_grad_norm_([weight], 1, foreach=True)
        nn.utils.clip_grad_value_([weight], 1, foreach=True)
        torch.optim.SGD([weight], foreach=True).zero_grad(set_to_none=False)
    for name in ("norm", "mul_", "clamp_min_", "zero_"):
        assert private.FOREACH + name in calls.arguments, changed(private.FOREACH + name)


def test_a_compiled_module_gives_back_its_original():
    module = nn.Linear(1, 1)
    assert private.uncompiled(torch.compile(module, backend="eager")) is module, changed("_orig_mod")


@pytest.fixture
def process_group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    yield
    torch.distributed.destroy_process_group()


def test_the_default_group_gives_its_store(process_group):
    assert hasattr(torch.distributed.distributed_c10d, "_get_default_store"), changed("_get_default_store")
    assert isinstance(private.default_store(), torch.distributed.Store), changed("_get_default_store")


def test_a_forward_pass_knows_whether_its_wrapper_is_in_a_join(process_group):
    answers, wrapper = [], nn.parallel.DistributedDataParallel(nn.Linear(1, 1))
    wrapper.module.register_forward_pre_hook(lambda *_: answers.append(private.is_in_join()))
    wrapper(torch.ones(1)).backward()
    with wrapper.join():
        wrapper(torch.ones(1)).backward()
        answers.append(private.is_in_join())
    assert answers == [False, True, False], changed("_active_ddp_module or _join_config")


def test_no_other_file_names_a_private_part_of_pytorch():
    files = [path for path in Path(private.__file__).parent.glob("*.py") if path.name != "private.py"]
    pattern = r"(?<![.\w])(?:torch|nn|distributed|functional)(?:\.\w+)*\._[A-Za-z]\w*"
    assert [name for path in files for name in re.findall(pattern, path.read_text())] == []

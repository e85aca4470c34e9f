"""PyTorch's CUDA tensors in `trace`, `torch.compile`, `Trainer` and `Model.run`. These tests need an NVIDIA GPU."""

import copy
import warnings

import numpy as np
import pytest

import schwann

torch = pytest.importorskip("torch")
if not torch.cuda.is_available():
    warnings.warn("NOT TESTED: CUDA tensors, since PyTorch finds no NVIDIA GPU", stacklevel=1)
    pytest.skip("PyTorch finds no NVIDIA GPU", allow_module_level=True)

from torch import nn
from torch.nn import functional

import schwann.torch
from schwann.torch._backend import compile_graph

pytestmark = pytest.mark.filterwarnings("error::schwann.torch.FallbackWarning")


@pytest.fixture(autouse=True)
def fresh_pytorch(monkeypatch):
    torch.manual_seed(0)
    torch.compiler.reset()
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)


def random(*shape):
    return torch.randn(*shape, device="cuda")


def perceptron():
    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 8)).cuda()


def trace(module, *examples, **options):
    return schwann.torch.trace(module, examples, cache=False, **options)


def compiled(module, **options):
    return torch.compile(module, backend=compile_graph, options=options or None)


def assert_close(found, expected):
    """Also compares the devices and the types."""
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def delay():
    """Keeps the current stream busy for some 50 ms."""
    torch.cuda._sleep(10**8)


def test_a_trace_takes_and_gives_cuda_tensors():
    module = perceptron()
    fast = trace(module, random(5, 32))
    inputs = [random(5, 32) for _ in range(6)]
    # All results stay alive, so each run has other addresses.
    assert_close([fast(x) for x in inputs], [module(x) for x in inputs])


def test_a_free_axis_takes_any_size():
    module = perceptron()
    fast = trace(module, random(5, 32), dynamic_shapes=[{0: torch.export.Dim("batch")}])
    for rows in [3, 0, 1, 70, 3]:
        x = random(rows, 32)
        assert_close(fast(x), module(x))


@pytest.mark.parametrize(
    "make",
    [lambda: random(32, 5).T, lambda: random(161)[1:].view(5, 32), lambda: random(32).expand(5, 32)],
    ids=["transposed", "misaligned", "expanded"],
)
def test_inputs_may_have_any_layout(make):
    module = perceptron()
    x = make()
    assert_close(trace(module, random(5, 32))(x), module(x))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.int64, torch.uint8, torch.bool], ids=str)
def test_tensors_keep_their_types(dtype):
    def function(x):
        return x.flip(0)

    x = (random(7) * 3).abs().floor().to(dtype)
    assert_close(trace(function, x)(x), function(x))


def test_a_run_is_ordered_on_the_current_stream():
    module = perceptron()
    x, late = torch.zeros(5, 32, device="cuda"), random(5, 32)
    fast = trace(module, x)
    for _ in range(3):
        fast(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        delay()
        x.copy_(late)
        found = fast(x) + 1
        x.zero_()
    torch.cuda.synchronize()
    assert_close(found, module(late) + 1)


def test_operators_on_the_host_wait_for_the_stream():
    def function(x):
        return (x.double().atan().float() @ x.T).double().atan()

    x, late = torch.zeros(16, 16, device="cuda"), random(16, 16)
    fast = trace(function, x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        delay()
        found = fast(x.copy_(late)).clone()
    torch.cuda.synchronize()
    assert_close(found, function(late))


def test_results_that_repeat_have_memory_of_their_own():
    def function(x):
        return x.clone(), x.tanh(), x.tanh()

    x = random(5, 32)
    found = trace(function, x)(x)
    assert_close(found, function(x))
    assert len({tensor.data_ptr() for tensor in [x, *found]}) == 4


def test_tensors_on_the_cpu_may_take_part():
    def function(x, scale, y):
        return x * scale + y.cuda(), (x @ x.T).cpu()

    inputs = random(5, 32), torch.tensor(2.0), torch.randn(32)
    assert_close(trace(function, *inputs)(*inputs), function(*inputs))


def test_operators_that_stay_in_pytorch_run_on_the_gpu():
    def function(x):
        return torch.special.bessel_j0(x @ x.T).tanh()

    # A mark would not do, since the module's takes precedence.
    warnings.simplefilter("ignore", schwann.torch.FallbackWarning)
    x = random(5, 32)
    assert_close(trace(function, x)(x), function(x))
    assert_close(compiled(function)(x), function(x))


def test_a_bad_index_is_an_error_and_the_model_goes_on():
    table = nn.Embedding(10, 8).cuda()
    good = torch.tensor([1, 9], device="cuda")
    fast = trace(table, good)
    with pytest.raises(schwann.Error, match="out of range"):
        fast(good + 1)
    assert_close(fast(good), table(good))


def test_a_trace_is_saved_with_the_weights_from_the_gpu(tmp_path):
    module, x = perceptron(), random(5, 32)
    trace(module, x).save(tmp_path / "model.schwann")
    [found] = schwann.load(tmp_path / "model.schwann").run({"input": x.cpu().numpy()}).values()
    assert_close(torch.from_numpy(found), module(x).cpu())


def test_run_gives_what_it_is_given():
    module, x = perceptron(), random(5, 32)
    model = trace(module, x).model
    assert_close(model.run({"input": x})["output"], module(x))
    on_host = model.run({"input": x.cpu().numpy()})["output"]
    assert isinstance(on_host, np.ndarray)
    assert_close(torch.from_numpy(on_host), module(x).cpu())


def test_run_checks_cuda_tensors():
    x = random(5, 32)
    model = trace(perceptron(), x, check_nan=True).model
    with pytest.raises(schwann.Error, match="`input` is float64, but the model needs float32"):
        model.run({"input": x.double()})
    with pytest.raises(schwann.Error, match=r"`input` has shape \[4, 32\]"):
        model.run({"input": x[:4]})
    with pytest.raises(schwann.Error, match="so does input `input`"):
        trace(lambda input: input + 1, x, check_nan=True).model.run({"input": x * torch.nan})


def test_a_tensor_on_the_wrong_device_is_an_error():
    x = random(5, 32)
    on_cpu = trace(perceptron().cpu(), x.cpu())
    with pytest.raises(schwann.Error, match="`input` is on cuda:0, but the model runs on cpu"):
        on_cpu.model.run({"input": x})
    with pytest.raises(schwann.Error, match="float32 on cuda:0"):
        on_cpu(x)
    with pytest.raises(schwann.Error, match="the tensors are on cuda:0, but `device` is 'cpu'"):
        trace(perceptron(), x, device="cpu")


@pytest.mark.parametrize("freeze", [False, True])
def test_compile_follows_the_weights_on_the_gpu(freeze):
    module, x = perceptron(), random(5, 32)
    fast = compiled(module, freeze=freeze)
    with torch.no_grad():
        for _ in range(2):
            assert_close(fast(x), module(x))
            module[0].weight.mul_(2)


def assert_same_gradients(module, *inputs):
    twin = copy.deepcopy(module)
    found, expected = compiled(module)(*inputs), twin(*inputs)
    assert_close(found, expected)
    assert found.stride() == expected.stride()
    cotangent = torch.randn_like(found)
    found.backward(cotangent)
    expected.backward(cotangent)
    assert_close([own.grad for own in module.parameters()], [own.grad for own in twin.parameters()])


def test_compile_gives_gradients():
    assert_same_gradients(perceptron(), random(5, 32))


def test_compile_trains_a_convolution_with_channels_last():
    module = nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.ReLU()).cuda()
    assert_same_gradients(module, random(2, 4, 9, 9).to(memory_format=torch.channels_last))


class Attention(nn.Module):
    def __init__(self, has_bias):
        super().__init__()
        self.projection = nn.Linear(32, 96)
        self.bias = nn.Parameter(torch.randn(2, 9, 9)) if has_bias else None

    def forward(self, x):
        q, k, v = self.projection(x).unflatten(-1, (3, 2, 16)).permute(2, 0, 3, 1, 4)
        attended = functional.scaled_dot_product_attention(q, k, v, self.bias, is_causal=self.bias is None)
        return attended.transpose(1, 2).flatten(2)


@pytest.mark.parametrize("has_bias", [False, True])
def test_compile_leaves_no_attention_in_pytorch(has_bias):
    assert_same_gradients(Attention(has_bias).cuda(), random(3, 9, 32))


class Regression(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(32, 16), *layers, nn.Linear(16, 1))

    def forward(self, x, y):
        return functional.mse_loss(self.layers(x), y)


def train_both(module, make_optimizer, between=lambda module: None):
    """Holds three steps of a `Trainer` to those of PyTorch, and gives the trainer and its optimizer."""
    twin = copy.deepcopy(module)
    optimizer, reference = make_optimizer(module.parameters()), make_optimizer(twin.parameters())
    trainer = schwann.torch.Trainer(module, (random(8, 32), random(8, 1)), optimizer=optimizer)
    for _ in range(3):
        batch = random(8, 32), random(8, 1)
        reference.zero_grad()
        expected = twin(*batch)
        expected.backward()
        reference.step()
        assert_close(trainer.step(*batch), expected)
        # There is no `sync()`, since steps work in the module's own memory.
        assert_close(module.state_dict(), twin.state_dict())
        with torch.no_grad():
            between(module)
            between(twin)
    return trainer, optimizer


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.05, momentum=0.9)


def test_a_trainer_updates_parameters_and_buffers_in_place():
    train_both(Regression(nn.BatchNorm1d(16), nn.Tanh()).cuda(), sgd)


def test_a_trainer_sees_changes_between_steps_on_any_stream():
    def between(module):
        delay()
        module.layers[0].weight.mul_(0.5)

    module = Regression(nn.Tanh()).cuda()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        train_both(module, sgd, between)


def test_pytorch_can_go_on_with_a_fused_optimizer():
    module = Regression(nn.Tanh()).cuda()
    trainer, optimizer = train_both(module, lambda parameters: torch.optim.AdamW(parameters, fused=True))
    trainer.sync()
    module(random(8, 32), random(8, 1)).backward()
    optimizer.step()
    assert {int(state["step"]) for state in optimizer.state.values()} == {4}


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(_context, x):
        assert x.is_cuda
        return 2 * x

    @staticmethod
    def backward(_context, gradient):
        return 2 * gradient


class Doubling(nn.Module):
    def forward(self, x):
        self.last = x.detach()
        return Doubled.apply(x)


def test_a_trainer_hands_python_cuda_tensors():
    module = Regression(Doubling()).cuda()
    train_both(module, sgd)
    assert module.layers[1].last.is_cuda


@pytest.mark.parametrize(("dtype", "auto_cast"), [(torch.float32, "matmult"), (torch.bfloat16, None)], ids=str)
def test_a_trainer_learns_in_16_bits(dtype, auto_cast):
    module = Regression(nn.Tanh()).to("cuda", dtype)
    batch = random(64, 32).to(dtype), random(64, 1).to(dtype)
    optimizer = torch.optim.Adam(module.parameters(), lr=0.02)
    trainer = schwann.torch.Trainer(module, batch, optimizer=optimizer, auto_cast=auto_cast)
    losses = [trainer.step(*batch) for _ in range(30)]
    trainer.sync()
    assert module(*batch) < losses[0] / 2
    assert all(state["exp_avg"].is_cuda and state["exp_avg"].any() for state in optimizer.state.values())

"""`schwann.torch.Trainer`, and `backward()` under `torch.compile`, against eager PyTorch."""

import copy
import warnings

import pytest
import timm.optim
import torch
import torchvision
import transformers as hf
from sklearn.datasets import load_digits
from torch import nn
from torch.nn import functional as F
from torch.optim import SGD, Adam, AdamW
from torch.utils.checkpoint import checkpoint

import schwann
from against_torch import assert_close, compile_whole
from schwann.torch import FallbackWarning, Trainer

pytestmark = pytest.mark.filterwarnings("error::schwann.torch.FallbackWarning")

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}


class Classifier(nn.Module):
    def __init__(self, *layers, **loss):
        super().__init__()
        self.body, self.loss = nn.Sequential(*layers), loss

    def forward(self, x, labels):
        return F.cross_entropy(self.body(x), labels, **self.loss)


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def mlp(*middle, **loss):
    torch.manual_seed(0)
    return Classifier(nn.Linear(12, 40), *(middle or [nn.ReLU()]), nn.Linear(40, 5), **loss)


def rows(count=16, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return {"x": torch.randn(count, 12, generator=generator), "labels": torch.randint(5, (count,), generator=generator)}


def text(labels):
    ids, mask = torch.randint(100, (4, 9)), (torch.arange(9) < torch.tensor([[9], [4], [7], [9]])).long()
    return {"input_ids": ids, "attention_mask": mask, "labels": labels(ids, mask)}


def next_tokens():
    return text(lambda ids, mask: ids.masked_fill(mask == 0, -100))


def eager_step(module, optimizer, batch, clip=None):
    optimizer.zero_grad()
    result = module(**batch)
    loss = getattr(result, "loss", result)
    loss.backward()
    if clip:
        nn.utils.clip_grad_norm_(module.parameters(), clip)
    optimizer.step()
    return loss.detach()


def follow(module, make_optimizer, batches, tolerance=1e-4, **options):
    """Trains the module both ways. Gives the trainer and its losses."""
    twin = copy.deepcopy(module)
    ours, theirs = make_optimizer(module), make_optimizer(twin)
    trainer, losses = Trainer(module, batches[0], optimizer=ours, **options), []
    for batch in batches:
        losses.append(trainer.step(**batch))
        assert_close(losses[-1], eager_step(twin, theirs, batch, options.get("max_grad_norm")), tolerance)
    trainer.sync()
    for (name, own), expected in zip(module.state_dict().items(), twin.state_dict().values(), strict=True):
        assert (own - expected).float().norm() <= 10 * tolerance * (1 + expected.float().norm()), name
    return trainer, losses


def sgd(module):
    return SGD(module.parameters(), 0.05, momentum=0.9)


WITHOUT_DROPOUT = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
MODELS = {
    "mlp": lambda: (mlp(), rows()),
    "resnet": lambda: (
        Classifier(torchvision.models.ResNet(torchvision.models.resnet.BasicBlock, [1, 1, 1, 1], 5)),
        {"x": torch.randn(4, 3, 48, 48), "labels": torch.tensor([0, 1, 4, 2])},
    ),
    "vit": lambda: (
        hf.ViTForImageClassification(hf.ViTConfig(**SIZES, image_size=32, num_labels=5)),
        {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.tensor([0, 1, 4, 2])},
    ),
    "bert": lambda: (
        hf.BertForMaskedLM(hf.BertConfig(**SIZES, **WITHOUT_DROPOUT, vocab_size=100)),
        next_tokens(),
    ),
    "neox": lambda: (hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(**SIZES, vocab_size=100, use_cache=False)), next_tokens()),
    "llama": lambda: (
        hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, num_key_value_heads=1, vocab_size=100, tie_word_embeddings=True)),
        next_tokens(),
    ),
}


def seeded(name):
    torch.manual_seed(0)
    module, batch = MODELS[name]()
    return module.train(), batch


@pytest.mark.parametrize("name", MODELS)
def test_the_loss_follows_pytorch_while_it_falls(name):
    module, batch = seeded(name)
    rate = 0.002 if name == "resnet" else 0.05
    trainer, losses = follow(module, lambda own: SGD(own.parameters(), rate, momentum=0.9), [batch] * 20, 1e-3)
    # A classifier of transformers' notes the kind of its problem in its config.
    assert trainer._captures == (2 if name == "vit" else 1)
    assert losses[-1] < 0.8 * losses[0]


@pytest.mark.parametrize("name", ["mlp", "resnet", "bert"])
def test_backward_is_compiled_whole_in_an_ordinary_loop(name):
    module, batch = seeded(name)
    twin, compiled = copy.deepcopy(module), compile_whole(module)
    ours, theirs = (SGD(own.parameters(), 0.002) for own in [module, twin])
    for _ in range(3):
        assert_close(eager_step(compiled, ours, batch), eager_step(twin, theirs, batch))
        found, expected = (torch.cat([own.grad.flatten() for own in each.parameters()]) for each in [module, twin])
        assert_close(found, expected, 1e-3)


def two_groups(module):
    first, last = module.body[0], module.body[-1]
    return [{"params": first.parameters(), "lr": 0.02, "weight_decay": 0}, {"params": last.parameters()}]


@pytest.mark.parametrize(
    "make",
    [
        lambda module: SGD(module.parameters(), 0.1),
        lambda module: SGD(two_groups(module), 0.1, momentum=0.8, dampening=0.3, weight_decay=0.1),
        lambda module: SGD(module.parameters(), 0.1, momentum=0.8, nesterov=True),
        lambda module: Adam(module.parameters(), 0.01, betas=(0.8, 0.9), eps=1e-3, weight_decay=0.1),
        lambda module: AdamW(two_groups(module), 0.01, weight_decay=0.5, fused=True),
        lambda module: timm.optim.Lamb(two_groups(module), 0.01, max_grad_norm=0.5),
        lambda module: timm.optim.Lamb(module.parameters(), 0.01, max_grad_norm=None, trust_clip=True),
    ],
)
def test_optimizers(make):
    follow(mlp(), make, [rows(seed=seed) for seed in range(5)])


def test_clipping_and_checkpointing():
    module, batch = seeded("bert")
    trainer, _ = follow(module, sgd, [batch] * 3, max_grad_norm=0.1, checkpointing=True)
    assert trainer.grad_norm > 0.1


def test_a_scheduler_is_followed_without_compiling_again_and_pytorch_can_take_over():
    module, twin = mlp(), mlp()
    ours, theirs = AdamW(module.parameters(), 0.05), AdamW(twin.parameters(), 0.05)
    schedulers = [torch.optim.lr_scheduler.OneCycleLR(own, 0.05, total_steps=12) for own in [ours, theirs]]
    trainer = Trainer(module, rows(), optimizer=ours)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        for step in range(12):
            if step in (4, 5):
                trainer.sync()
                ours.load_state_dict(copy.deepcopy(ours.state_dict()))
            loss = eager_step(module, ours, rows()) if step == 4 else trainer.step(**rows())
            assert_close(loss, eager_step(twin, theirs, rows()))
            for scheduler in schedulers:
                scheduler.step()
    assert trainer._core.compilations() == 1


def test_other_batch_sizes_cost_one_more_compilation():
    trainer, _ = follow(mlp(), sgd, [rows(count) for count in [16, 16, 5, 16, 9, 5, 2]])
    assert trainer._core.compilations() == 2


def test_accumulated_batches_are_one_large_batch():
    module, twin, batch = mlp(), mlp(), rows(12)
    trainer, optimizer = Trainer(module, rows(4), optimizer=sgd(module), accumulation=3), sgd(twin)
    for _ in range(3):
        losses = [
            trainer.step(x, labels) for x, labels in zip(batch["x"].split(4), batch["labels"].split(4), strict=True)
        ]
        assert_close(sum(losses) / 3, eager_step(twin, optimizer, batch))


def test_frozen_layers_stay_and_may_thaw():
    module, twin = mlp(), mlp()
    for own in [module, twin]:
        own.body[0].requires_grad_(False)
    ours, theirs = AdamW(module.parameters(), 0.01), AdamW(twin.parameters(), 0.01)
    trainer, before = Trainer(module, rows(), optimizer=ours), module.body[0].weight.clone()
    for step in range(6):
        if step == 3:
            assert torch.equal(module.body[0].weight, before)
            for own in [module, twin]:
                own.requires_grad_(True)
        assert_close(trainer.step(**rows()), eager_step(twin, theirs, rows()))


@pytest.mark.parametrize(
    "loss",
    [
        {"weight": torch.rand(5), "ignore_index": 2, "label_smoothing": 0.2},
        {"reduction": "sum", "label_smoothing": 0.1},
    ],
)
def test_forms_of_cross_entropy(loss):
    follow(mlp(**loss), lambda module: SGD(module.parameters(), 0.01), [rows()] * 2)
    if "ignore_index" not in loss:
        follow(mlp(**loss), lambda module: SGD(module.parameters(), 0.01), [rows() | {"labels": torch.rand(16, 5)}] * 2)


def without_gradient(x):
    with torch.no_grad():
        scale = x.abs().mean()
    return x / scale


class Reversal(torch.autograd.Function):
    @staticmethod
    def forward(context, x, strength):
        context.strength = strength
        return x.view_as(x)

    @staticmethod
    def backward(context, gradient):
        return -context.strength * gradient, None


class Doubling(torch.autograd.Function):
    @staticmethod
    def forward(x):
        return x.round()

    @staticmethod
    def setup_context(ctx, inputs, output):
        pass

    @staticmethod
    def backward(context, gradient):
        return 2 * gradient


reverse = Reversal.apply


@pytest.mark.parametrize(
    "layer",
    [
        Lambda(lambda x: x + (x.round() - x).detach() + x.data * x),
        Lambda(without_gradient),
        Lambda(lambda x: Reversal.apply(x, 0.5) + Doubling.apply(x)),
        Lambda(lambda x: reverse(x, 0.5) + torch.no_grad()(reverse)(x, 3.0).sin()),
        Lambda(lambda x: checkpoint(lambda x: reverse(x, 2.0) * x.detach(), x, use_reentrant=True)),
        nn.Sequential(nn.BatchNorm1d(40), nn.GELU(), nn.LayerNorm(40), nn.SiLU(), nn.RMSNorm(40), nn.Softplus()),
        nn.Sequential(
            nn.Unflatten(1, (2, 4, 5)),
            nn.ConvTranspose2d(2, 2, 2, 2),
            nn.GroupNorm(1, 2),
            nn.AvgPool2d(2),
            nn.Flatten(),
        ),
        nn.Sequential(nn.Unflatten(1, (5, 8)), nn.GRU(8, 8, batch_first=True), Lambda(lambda pair: pair[0].flatten(1))),
    ],
)
def test_gradients_go_where_pytorchs_go(layer):
    follow(mlp(layer), sgd, [rows()] * 3)


@pytest.mark.parametrize(
    "change",
    [
        lambda x: x.detach_(),
        lambda x: x.data.clamp_(-1, 1),
        lambda x: x.detach()[0].zero_(),
        lambda x: setattr(x, "data", x.sign()),
        torch.no_grad()(lambda x: x.__itruediv__(2)),
    ],
)
def test_a_change_behind_the_back_of_the_gradients_is_refused(change):
    module = mlp(Lambda(lambda x: [change(x), x][1]))
    with pytest.raises(schwann.Error, match="in place"):
        Trainer(module, rows(), optimizer=sgd(module))


def test_slopes_at_zero():
    names = "abs asin asinh atan atanh cos cosh erf exp expm1 log1p relu sigmoid sin sinh square tan tanh"
    activations = "celu elu gelu hardsigmoid hardswish leaky_relu logsigmoid mish selu silu softplus softsign"
    functions = [
        *(getattr(torch, name) for name in names.split()),
        *(getattr(F, name) for name in activations.split()),
        *(lambda x, y=y, run=run: torch.atan2(x + y, 2 * x + run) for y, run in [(1, 0), (0, -2), (1, 1)]),
        lambda x: torch.xlogy(x, x + 2),
        lambda x: torch.logaddexp(x, 2 * x),
        lambda x: F.binary_cross_entropy_with_logits(x, torch.ones_like(x)),
    ]
    module = Lambda(lambda x: sum(function(own + x) for function, own in zip(functions, module.at, strict=True)))
    module.at = nn.Parameter(torch.zeros(len(functions)))
    [expected] = torch.autograd.grad(module(torch.zeros(())), module.at)
    Trainer(module, torch.zeros(()), optimizer=SGD([module.at], 1)).step(torch.zeros(()))
    torch.testing.assert_close(-module.at.detach(), expected)


TIES = {
    "clamp": lambda x, y, z: x.clamp(0, 1) + F.relu6(y) + F.hardtanh(z),
    "clamp of tensors": lambda x, y, z: x.clamp(y, z),
    "clamp of one tensor": lambda x, y, z: x.clamp(min=y) + x.clamp(max=z),
    "clamp of constants": lambda x, y, z: x.clamp(torch.zeros(()), torch.ones(())),
    "maximum": lambda x, y, z: torch.maximum(x, y) + torch.min(z, torch.zeros_like(z)),
    "max": lambda x, y, z: x.max(1).values + y.min(-1, keepdim=True).values + z.max(),
    "amax": lambda x, y, z: x.amax(0) + y.unfold(1, 2, 2).amax(-1).sum(),
    "pooling": lambda x, y, z: F.max_pool2d(x[None], 3, 2, 1) + F.max_pool2d(y[None], 2),
    "other pooling": lambda x, y, z: F.max_pool1d(x, 3) + F.adaptive_max_pool2d(y[None], (6, 2)),
}


def test_gradients_at_ties_and_bounds():
    def loss(x):
        results = (function(*own).flatten() for function, own in zip(TIES.values(), module.at, strict=True))
        return x * sum((result * torch.arange(1, len(result) + 1)).sum() for result in results)

    torch.manual_seed(0)
    module = Lambda(loss)
    module.at = nn.Parameter(torch.randint(-1, 2, (len(TIES), 3, 6, 6)).float())
    [expected] = torch.autograd.grad(module(torch.ones(())), module.at)
    before = module.at.detach().clone()
    Trainer(module, torch.ones(()), optimizer=SGD([module.at], 1)).step(torch.ones(()))
    torch.testing.assert_close(*(dict(zip(TIES, own, strict=True)) for own in [before - module.at.detach(), expected]))


@pytest.mark.filterwarnings("ignore:the step has been captured")
def test_changes_between_steps_are_followed():
    def build():
        torch.manual_seed(0)
        image = [nn.Unflatten(1, (2, 4, 5)), nn.Conv2d(2, 2, 3, padding=1), nn.Flatten()]
        module = mlp(nn.LeakyReLU(), *image).to(memory_format=torch.channels_last)
        return module, sgd(module)

    (module, optimizer), twin = build(), build()
    trainer = Trainer(module, rows(), optimizer=optimizer)
    for change in [
        lambda body: setattr(body[1], "negative_slope", 0.5),
        lambda body: body.__setitem__(1, nn.Tanh()),
        lambda body: body[0].register_forward_hook(lambda layer, inputs, output: 2 * output),
        lambda body: body[3].weight.detach().clamp_(-10, 10),
        lambda body: body[3].weight.data.mul_(0.5),
    ]:
        change(module.body), change(twin[0].body)
        assert_close(trainer.step(**rows()), eager_step(*twin, rows()))
    optimizer.register_step_post_hook(print)
    with pytest.raises(schwann.Error, match="optimizer's hooks"):
        trainer.step(**rows())


class TwoHeads(nn.Module):
    def __init__(self):
        super().__init__()
        self.heads = nn.ModuleList([mlp(), mlp()])

    def forward(self, x, labels):
        return self.heads[0 if len(x) > 1 else 1](x, labels)


def test_batches_may_reach_different_parameters_but_not_within_an_update():
    batches = [rows(count) for count in [6, 4, 5, 1, 3, 1]]
    follow(TwoHeads(), lambda module: Adam(module.parameters(), 0.02), batches)
    trainer = Trainer(module := TwoHeads(), rows(), optimizer=sgd(module), accumulation=2)
    trainer.step(**rows())
    with pytest.raises(schwann.Error, match="different parameters"):
        trainer.step(**rows(1))


def test_the_padding_of_an_embedding_is_not_trained():
    module = Classifier(nn.Embedding(4, 5, padding_idx=1))
    follow(module, sgd, [{"x": torch.tensor([0, 1, 1, 3]), "labels": torch.tensor([0, 1, 2, 3])}] * 2)
    assert not module.body[0].weight[1].any()


@torch.library.custom_op("tests::snake", mutates_args=())
def snake(x: torch.Tensor) -> torch.Tensor:
    return x + x.sin() ** 2


snake.register_fake(torch.empty_like)
snake.register_autograd(
    lambda context, gradient: gradient * (1 + (2 * context.saved_tensors[0]).sin()),
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs),
)


def test_a_custom_operator_brings_its_gradient():
    with pytest.warns(FallbackWarning, match="tests.snake"):
        follow(mlp(Lambda(lambda x: snake(x))), sgd, [rows(), rows(), rows(7)])


def test_dropout_follows_the_seed_and_keeps_the_mean():
    class Mean(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = nn.Parameter(torch.ones(10_000))

        def forward(self, x):
            return F.dropout(self.weight * x, 0.25).mean()

    def run(seed):
        trainer = Trainer(module := Mean(), torch.ones(()), optimizer=SGD(module.parameters(), 1), seed=seed)
        return [float(trainer.step(torch.ones(()))) for _ in range(2)], module.weight.detach()

    (losses, weights), (again, _), (other, _) = run(1), run(1), run(2)
    assert losses == again != other
    assert losses[0] != losses[1]
    assert losses == pytest.approx([1, 1], abs=0.03)
    assert float((weights == 1).float().mean()) == pytest.approx(0.25**2, abs=0.01)


@pytest.mark.parametrize("kind", ["int16", "bf16", "fp16", "tf32", "fp8_e4m3"])
def test_narrow_products_stay_near(kind):
    module, batch = seeded("neox")
    _, losses = follow(module, sgd, [batch] * 5, 0.1 if kind == "fp8_e4m3" else 1e-2, auto_cast_type=kind)
    assert losses != follow(seeded("neox")[0], sgd, [batch] * 5)[1]


def test_tiny_gradients_survive_in_float16():
    def change(module, dtype, **options):
        before, batch = module.body[0].weight.detach().clone(), rows()
        scaled = Lambda(lambda x: module(x, batch["labels"]).float() * 1e-7)
        scaled.module = module
        Trainer(scaled, batch["x"].to(dtype), optimizer=SGD(module.parameters(), 1e7), **options).step(
            batch["x"].to(dtype)
        )
        return module.body[0].weight.detach() - before

    assert_close(change(mlp(), torch.float32, auto_cast_type="fp16"), change(mlp(), torch.float32), 0.02)


def test_weights_of_float16_have_a_master_copy_and_an_overflow_is_tried_again():
    module, twin, batch = mlp().half(), mlp(), rows()
    trainer, optimizer = Trainer(module, batch | {"x": batch["x"].half()}, optimizer=sgd(module)), sgd(twin)
    for _ in range(5):
        assert_close(trainer.step(batch["x"].half(), batch["labels"]).float(), eager_step(twin, optimizer, batch), 5e-3)
    trainer.sync()
    assert_close(module.body[0].weight.float(), twin.body[0].weight, 5e-3)


def test_updates_below_a_unit_of_bfloat16_add_up():
    def run(seed):
        module = Lambda(lambda x: (module.weight * x).float().sum())
        module.weight = nn.Parameter(torch.ones(4096, dtype=torch.bfloat16))
        trainer = Trainer(
            module, one := torch.ones((), dtype=torch.bfloat16), optimizer=SGD(module.parameters(), 1e-4), seed=seed
        )
        for _ in range(50):
            trainer.step(one)
        return module.weight.detach().float()

    assert float(run(0).mean()) == pytest.approx(1 - 50e-4, abs=3e-4)
    assert torch.equal(run(0), run(0))
    assert not torch.equal(run(0), run(1))


def test_a_nan_or_a_bad_label_changes_nothing():
    module = mlp(nn.BatchNorm1d(40))
    trainer = Trainer(module, rows(), optimizer=(optimizer := AdamW(module.parameters())))
    trainer.step(**rows())
    before = copy.deepcopy([module.state_dict(), optimizer.state_dict()["state"]])
    with pytest.raises(schwann.Error, match="the loss is not finite"):
        trainer.step(**rows() | {"x": torch.full((16, 12), torch.nan)})
    with pytest.raises(schwann.Error, match="index 5 is out of range"):
        trainer.step(**rows() | {"labels": torch.full((16,), 5)})
    assert_close([module.state_dict(), optimizer.state_dict()["state"]], before, 0)


def asserting(x):
    torch._assert_async(x.abs().max() < 100, "too large")
    return x


def test_a_failed_assertion_or_a_negative_index_changes_nothing():
    module = mlp(Lambda(asserting), Lambda(lambda x: x.index_select(1, module.order)))
    module.order = torch.arange(40)
    trainer = Trainer(module, rows(), optimizer=sgd(module))
    trainer.step(**rows())
    before = copy.deepcopy(module.state_dict())
    with pytest.raises(schwann.Error, match="too large"):
        trainer.step(**rows() | {"x": torch.full((16, 12), 1e4)})
    module.order[0] = -1
    with pytest.raises(schwann.Error, match="out of range"):
        trainer.step(**rows())
    assert_close(module.state_dict(), before, 0)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda module: torch.optim.RMSprop(module.parameters()), {}, "not a RMSprop"),
        (lambda module: Adam(module.parameters(), amsgrad=True), {}, "amsgrad"),
        (lambda module: sgd(mlp()), {}, "not the module's"),
        (lambda module: sgd(module.requires_grad_(False)), {}, "frozen"),
        (sgd, {"auto_cast_type": "int8"}, "int8"),
        (sgd, {"accumulation": 0}, "positive"),
    ],
)
def test_what_cannot_be_followed_is_refused(make, options, message):
    module = mlp()
    with pytest.raises(schwann.Error, match=message):
        Trainer(module, rows(), optimizer=make(module), **options)


def test_a_loss_for_each_row_is_refused():
    with pytest.raises(schwann.Error, match="take its mean"):
        Trainer(module := mlp(reduction="none"), rows(), optimizer=sgd(module))


def test_an_mlp_learns_the_digits():
    torch.manual_seed(0)
    pixels, labels = map(torch.tensor, load_digits(return_X_y=True))
    pixels, (held_out, seen) = pixels.float() / 16, torch.randperm(len(labels)).tensor_split([360])
    module = Classifier(nn.Linear(64, 128), nn.ReLU(), nn.Dropout(0.1), nn.Linear(128, 10))
    trainer = Trainer(module, (pixels[:64], labels[:64]), optimizer=AdamW(module.parameters(), 5e-3))
    for batch in seen.split(64) * 15:
        trainer.step(pixels[batch], labels[batch])
    trainer.sync()
    assert (module.eval().body(pixels[held_out]).argmax(1) == labels[held_out]).float().mean() > 0.95

"""What each rank of `test_the_trainer_follows_pytorch` runs."""

import copy
import sys

import pytest
import torch
import transformers as hf

import schwann
from schwann.torch import Trainer, job

PLAN = {"*.dense_h_to_4h.weight": "column", "*.dense_4h_to_h.weight": "row", "*.embed_in.weight": "vocabulary"}
PLAN |= {"*.query_key_value.weight": "column", "*.dense.weight": "row"}
LAYOUTS = {
    2: [{}, {"tp_degree": 2, "tp_plan": PLAN}, {"pp_degree": 2, "micro_batches": 4}],
    4: [
        {"tp_degree": 2, "zero1": True, "sequence_parallel": True},
        {"tp_degree": 2, "pp_degree": 2, "micro_batches": 2},
    ],
}
IDS = torch.randint(64, (8, 12), generator=torch.Generator().manual_seed(0))


def pair(seed):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    model = hf.GPTNeoXForCausalLM(hf.GPTNeoXConfig(**sizes, vocab_size=64, use_cache=False))
    return model, torch.optim.AdamW(model.parameters(), 3e-3)


def flat(tensors):
    return torch.cat([tensor.detach().flatten() for tensor in tensors])


def assert_close(found, expected):
    assert (flat(found) - flat(expected)).norm() < 2e-3 * flat(expected).norm()


torch.set_num_threads(1)
(theirs, their_optimizer), course = pair(0), []
for _ in range(20):
    their_optimizer.zero_grad()
    (loss := theirs(IDS, labels=IDS).loss).backward()
    torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
    their_optimizer.step()
    course.append(loss.item())
assert course[-1] < 0.8 * course[0]


class Loss(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, ids, factor):
        return self.model(ids, labels=ids).loss * factor


for layout in LAYOUTS[job().size]:
    # Only rank 0 starts from the right weights.
    (model, optimizer), one = pair(job().rank), torch.tensor(1.0)
    rows = len(IDS) * layout.get("tp_degree", 1) * layout.get("pp_degree", 1) // job().size
    trainer = Trainer(Loss(model), (IDS[:rows], one), optimizer=optimizer, max_grad_norm=0.5, **layout)
    own = IDS.chunk(trainer.data_size)[trainer.data_rank]
    for step, expected in enumerate(course):
        assert trainer.step(own, one).item() == pytest.approx(expected, rel=1e-3), (layout, step)
        if step == 3:
            with pytest.raises(schwann.Error, match="loss is not finite"):
                trainer.step(own, torch.tensor(torch.nan if trainer.data_rank == 0 else 1.0))
        if step == 9:
            trainer.sync()
            optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    held = sum(len for name, len in trainer._core.memory().items() if ":" not in name)
    assert held < (1.01 if trainer.data_size == job().size else 0.7) * 4 * len(flat(model.parameters()))
    trainer.sync()
    assert_close([*model.parameters()], [*theirs.parameters()])
    assert_close(
        *(
            [state["exp_avg_sq"] for state in map(own.state.get, own.param_groups[0]["params"])]
            for own in [optimizer, their_optimizer]
        )
    )

trainer.step(own, one)
with torch.no_grad(), pytest.raises(schwann.Error, match="before changing it"):
    next(model.parameters()).mul_(2)
    trainer.step(own, one)
with pytest.raises(schwann.Error, match="no parameter is called"):
    Trainer(Loss(model), (own, one), optimizer=optimizer, tp_degree=2, tp_plan={"dense": "row"})


class Quirks(torch.nn.Module):
    """Heads that take turns, a counter that the first stage reads, and a buffer that is only written."""

    def __init__(self):
        super().__init__()
        self.body = torch.nn.Sequential(*[torch.nn.Linear(8, 8) for _ in range(3)])
        self.heads = torch.nn.ModuleList([torch.nn.Linear(8, 1) for _ in range(2)])
        self.register_buffer("count", torch.ones(()))
        self.register_buffer("last", torch.zeros(()))
        self.register_buffer("offset", torch.zeros(()))
        self.gains = [1.0]

    def forward(self, x, head):
        self.count += 1
        loss = self.heads[head](self.body(x * self.count * self.gains[0] + self.offset)).square().mean()
        self.last.copy_(loss.detach())
        return loss


if job().size == 2:
    torch.manual_seed(0)
    theirs, x = Quirks(), torch.randn(4, 8)
    ours = copy.deepcopy(theirs)
    their_optimizer, optimizer = (torch.optim.SGD(own.parameters(), 0.01) for own in [theirs, ours])
    trainer = Trainer(ours, (x, 0), optimizer=optimizer, pp_degree=2)
    for head in [0, 1, 0, 1]:
        their_optimizer.zero_grad()
        theirs(x, head).backward()
        their_optimizer.step()
        trainer.step(x, head)
        # Edits that PyTorch does not count, to a buffer that no step changes and to a parameter after a sync.
        for own in [ours, theirs]:
            own.offset.data.add_(0.1)
            own.gains[0] += 0.1 * head
        if head:
            trainer.sync()
            for own in [ours, theirs]:
                own.body[0].weight.data.mul_(0.9)
    trainer.sync()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())
    for early in [ours.body[0].weight, ours.count]:
        trainer.step(x, 0)
        early.data.add_(1)
        for call in [lambda: trainer.step(x, 0), trainer.sync]:
            with pytest.raises(schwann.Error, match="before changing it"):
                call()
    with pytest.raises(schwann.Error, match="not in step"):
        Trainer(ours, (x, 0), optimizer=optimizer).step(x, job().rank)
sys.stdout.write("follows\n")

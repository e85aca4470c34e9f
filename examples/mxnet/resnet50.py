"""Writes a ResNet-50 with seeded weights here, as resnet50-symbol.json and resnet50-0000.params.

It also writes three random images to inputs.npz, and what MXNet makes of them from those files to expected.npy.
"""

import mxnet as mx
import numpy as np

random = np.random.default_rng(0)
images = random.standard_normal((3, 3, 224, 224), np.float32)


def seeded(name: str, shape: tuple[int, ...]) -> object:
    """MXNet starts each batch norm as the identity, which would hide a mistake in converting one."""
    if name.endswith("weight"):
        return random.standard_normal(shape, np.float32) / np.sqrt(np.prod(shape[1:]))
    return random.uniform(0.5, 1.5, shape) if name.endswith(("gamma", "var")) else random.normal(0, 0.1, shape)


network = mx.gluon.model_zoo.vision.resnet50_v1(prefix="resnet50_")
network.initialize(mx.init.Zero())
network.hybridize()
# Only a run gives the weights their shapes and the network its symbol.
network(mx.nd.array(images[:1]))
for name, parameter in network.collect_params().items():
    parameter.set_data(mx.nd.array(seeded(name, parameter.shape)))
network.export("resnet50")

saved = mx.gluon.SymbolBlock.imports("resnet50-symbol.json", ["data"], "resnet50-0000.params")
np.savez("inputs.npz", data=images)
np.save("expected.npy", saved(mx.nd.array(images)).asnumpy())

"""The operators that scikit-learn and the libraries for boosted trees export, against ONNX Runtime."""

import numpy as np
import pytest

import models
import schwann

FEATURES = 5
TESTS = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ"]


def whole_numbers(*shape, dtype=np.float32):
    """From so small a range that they often meet a threshold or a key."""
    return np.random.default_rng(0).integers(-3, 4, shape).astype(dtype)


def with_gaps(x):
    return np.where(models.random(*x.shape) > 1, np.nan, x)


def single(op_type, x, outputs=("y",), **attributes):
    return models.single(op_type, {"x": x}, domain="ai.onnx.ml", outputs=outputs, **attributes)


def check(*arguments, **attributes):
    path, fed = single(*arguments, **attributes)
    models.assert_close(schwann.compile(path).run(fed), models.reference(path, fed))


def forest(prefix, targets, lowest_weight=-0.1):
    """Attributes for trees of unequal depth. Each leaf votes for one of `targets`."""
    rng, nodes, votes = np.random.default_rng(1), [], []
    for tree, forks in enumerate([7, 0, 20, 1, 4, 12, 3, 9]):
        for node in range(2 * forks + 1):
            is_leaf = node >= forks
            branches = [0, 0] if is_leaf else [2 * node + 1, 2 * node + 2]
            test = ["LEAF" if is_leaf else str(rng.choice(TESTS)), rng.integers(FEATURES), float(rng.integers(-2, 3))]
            nodes.append([tree, node, *branches, *test, rng.integers(2)])
            if is_leaf:
                votes.append([tree, node, rng.choice(targets), rng.uniform(lowest_weight, 0.125)])
    names = [f"nodes_{name}" for name in ["treeids", "nodeids", "truenodeids", "falsenodeids"]]
    names += [f"nodes_{name}" for name in ["modes", "featureids", "values", "missing_value_tracks_true"]]
    names += [f"{prefix}_{name}" for name in ["treeids", "nodeids", "ids", "weights"]]
    return dict(zip(names, map(list, [*zip(*nodes, strict=True), *zip(*votes, strict=True)]), strict=True))


@pytest.mark.parametrize("aggregate", ["SUM", "AVERAGE", "MIN", "MAX"])
def test_trees_that_regress(aggregate):
    x = with_gaps(whole_numbers(200, FEATURES))
    check("TreeEnsembleRegressor", x, n_targets=3, aggregate_function=aggregate, **forest("target", [0, 1, 2]))
    # With several targets, ONNX Runtime drops the base of one that gets no vote.
    settings = {"n_targets": 1, "aggregate_function": aggregate, "base_values": [2.0]}
    check("TreeEnsembleRegressor", x, **forest("target", [0]), **settings)


@pytest.mark.parametrize(
    ("labels", "voted", "lowest_weight", "settings"),
    [
        ([7, 3, 5], [0, 1, 2], 0, {}),
        ([7, 3, 5], [0, 1, 2], -0.1, {"post_transform": "SOFTMAX", "base_values": [0.1, 0.0, -0.1]}),
        ([7, 3, 5], [0, 1, 2], 0, {"post_transform": "SOFTMAX_ZERO"}),
        ([0, 1], [0], 0, {}),
        ([0, 1], [0], -0.1, {"post_transform": "LOGISTIC", "base_values": [-0.1]}),
    ],
)
def test_trees_that_classify(labels, voted, lowest_weight, settings):
    attributes = forest("class", voted, lowest_weight) | settings | {"classlabels_int64s": labels}
    check("TreeEnsembleClassifier", whole_numbers(200, FEATURES), ["label", "scores"], **attributes)


@pytest.mark.parametrize(
    ("name", "value", "cause"),
    [
        ("nodes_truenodeids", 0, "its trees have a cycle"),
        ("nodes_truenodeids", 99, "tree 0 has no node 99"),
        ("nodes_nodeids", 1, "the same id"),
        ("nodes_featureids", FEATURES, "out of range"),
        ("target_nodeids", 0, "not a leaf"),
        ("target_ids", 1, "target 1 is not among"),
    ],
)
def test_broken_trees_are_refused(name, value, cause):
    attributes = forest("target", [0])
    attributes[name][0] = value
    path, fed = single("TreeEnsembleRegressor", whole_numbers(2, FEATURES), n_targets=1, **attributes)
    with pytest.raises(schwann.Error, match=cause):
        schwann.compile(path).run(fed)


def test_linear_models():
    x, weights = models.random(9, FEATURES), models.random(3 * FEATURES, seed=1).tolist()
    model = {"coefficients": weights, "intercepts": [0.5, 0.0, -1.0]}
    check("LinearRegressor", x, targets=3, **model)
    check("LinearClassifier", x, ["label", "scores"], classlabels_ints=[4, 2, 9], post_transform="LOGISTIC", **model)
    path, _ = single("LinearClassifier", x, ["label", "scores"], classlabels_strings=["a", "b", "c"], **model)
    with pytest.raises(schwann.Error, match="strings are not supported, so use integers"):
        schwann.compile(path)


@pytest.mark.parametrize("norm", ["MAX", "L1", "L2"])
def test_normalizing_leaves_a_row_of_zeros(norm):
    check("Normalizer", np.float32([[1, -4, 2], [0, 0, 0]]), norm=norm)


def test_features_are_prepared():
    x = whole_numbers(20, 3)
    check("Scaler", x, offset=[1.0, 2.0, 3.0], scale=[0.5, 2.0, -1.0])
    check("Imputer", with_gaps(x), imputed_value_floats=[7.0, 8.0, 9.0], replaced_value_float=np.nan)
    check("Imputer", x.astype(np.int64), imputed_value_int64s=[7], replaced_value_int64=-1)
    check("OneHotEncoder", x, cats_int64s=[2, -1, 0])


@pytest.mark.parametrize("count", [1, 2, 5, 300])
def test_labels_are_looked_up(count):
    keys, values = np.random.default_rng(0).permutation(2 * count)[:count].tolist(), list(range(count))
    x = np.arange(-1, 2 * count + 1)
    check("LabelEncoder", x, keys_int64s=keys, values_int64s=values)
    x, keys = np.float32([*x, np.nan]), [np.nan, *map(float, keys[1:])]
    check("LabelEncoder", x, keys_floats=keys, values_int64s=values, default_int64=-7)

"""Grows a random forest and stores it as ONNX."""

import numpy as np
import onnx
from numpy.typing import NDArray
from onnx import TensorProto, helper, numpy_helper
from sklearn.ensemble import RandomForestClassifier

from skydiff.console import progress
from skydiff.imaging.exposure import Vector
from skydiff.realbogus.features import FEATURES
from skydiff.realbogus.model import FORMAT_VERSION, Model

TREES, _AT_ONCE = 48, 8
LEAVES = 1000  # of each tree; with TREES, this bounds the file's size and the time to load it


def grow(
    rows: NDArray[np.float32], real: NDArray[np.bool_], weight: Vector, *, seed: int = 0
) -> RandomForestClassifier:
    forest = RandomForestClassifier(
        criterion="entropy",
        max_features=8,
        max_leaf_nodes=LEAVES,
        min_samples_leaf=2,
        max_samples=min(len(rows), 100_000),
        random_state=seed,
        n_jobs=-1,
        warm_start=True,
    )
    for count in progress(range(_AT_ONCE, TREES + 1, _AT_ONCE), "Growing the forest"):
        forest.set_params(n_estimators=count).fit(rows, real, sample_weight=weight)
    return forest


def export(forest: RandomForestClassifier, *, label: str, threshold: float = 0.5) -> Model:
    """The forest as one TreeEnsemble node, whose packed tensors load several times faster than skl2onnx's lists."""
    trees = [estimator.tree_ for estimator in forest.estimators_]
    starts = np.cumsum([0] + [tree.node_count for tree in trees])[:-1]
    left, right = (
        np.concatenate([getattr(tree, side) + start for tree, start in zip(trees, starts, strict=True)])
        for side in ("children_left", "children_right")
    )
    leaf = np.concatenate([tree.children_left < 0 for tree in trees])
    number = np.where(leaf, np.cumsum(leaf), np.cumsum(~leaf)) - 1  # leaves and branches are numbered apart
    roots = starts[~leaf[starts]]  # a tree with no split says nothing
    left, right = left[~leaf], right[~leaf]
    value = np.concatenate([tree.value[:, 0, 1] for tree in trees])[leaf] / len(roots)
    split = np.concatenate([tree.threshold for tree in trees])[~leaf]
    node = helper.make_node(
        "TreeEnsemble",
        ["features"],
        ["score"],
        domain="ai.onnx.ml",
        n_targets=1,
        aggregate_function=1,
        tree_roots=number[roots].tolist(),
        nodes_featureids=np.concatenate([tree.feature for tree in trees])[~leaf].tolist(),
        nodes_modes=numpy_helper.from_array(np.zeros(len(split), np.uint8)),
        nodes_splits=numpy_helper.from_array(split.astype(np.float32)),
        nodes_truenodeids=number[left].tolist(),
        nodes_trueleafs=leaf[left].astype(int).tolist(),
        nodes_falsenodeids=number[right].tolist(),
        nodes_falseleafs=leaf[right].astype(int).tolist(),
        leaf_targetids=[0] * len(value),
        leaf_weights=numpy_helper.from_array(value.astype(np.float32)),
    )
    graph = helper.make_graph(
        [node],
        "realbogus",
        [helper.make_tensor_value_info("features", TensorProto.FLOAT, [None, len(FEATURES)])],
        [helper.make_tensor_value_info("score", TensorProto.FLOAT, [None, 1])],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("ai.onnx.ml", 5)]
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10, producer_name="skydiff")
    metadata = {"skydiff_format": str(FORMAT_VERSION), "features": " ".join(FEATURES), "label": label}
    helper.set_model_props(model, metadata | {"threshold": repr(threshold)})
    return Model(model.SerializeToString())


def with_threshold(model: Model, threshold: float) -> Model:
    stored = onnx.load_from_string(model.content)
    metadata = {entry.key: entry.value for entry in stored.metadata_props}
    helper.set_model_props(stored, metadata | {"threshold": repr(threshold)})
    return Model(stored.SerializeToString())

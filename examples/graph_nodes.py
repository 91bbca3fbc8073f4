"""Finds each node's community in a graph, from a few labelled nodes and features too noisy to tell alone.

python examples/graph_nodes.py
"""

import argparse

import numpy as np

from laminax import layers as tl
from laminax import optimizers
from laminax.supervised import Loop, TrainTask

N_NODES, N_COMMUNITIES, N_LABELLED = 300, 3, 30


def NodeClassifier():
    return tl.Serial(
        tl.GraphConv(16),  # nodes, edges
        tl.Relu(),
        tl.GraphConv(N_COMMUNITIES),  # logits, edges
        tl.Select([0], n_in=2),
    )


def random_graph(generator):
    """Nodes link ten times as readily inside their community as outside it."""
    communities = np.arange(N_NODES, dtype=np.int32) % N_COMMUNITIES
    chance = np.where(communities[:, None] == communities, 0.1, 0.01)
    edges = np.argwhere(np.triu(generator.random(chance.shape) < chance, k=1)).astype(np.int32)
    features = np.eye(N_COMMUNITIES, 8)[communities] + generator.normal(size=(N_NODES, 8))
    return features.astype(np.float32), edges, communities


def main(steps):
    features, edges, communities = random_graph(np.random.default_rng(0))
    is_labelled = np.arange(N_NODES) < N_LABELLED
    # The whole graph is the one batch. Weights of zero hide the other nodes' labels from the loss.
    batch = features, edges, communities, is_labelled.astype(np.float32)
    loop = Loop(NodeClassifier(), TrainTask([batch] * steps, tl.CrossEntropyLoss(), optimizers.Adam(0.02)))
    loop.run(steps)

    logits = tl.Accelerate(loop.model)((features, edges))
    for source, scores in [("features alone", features[:, :N_COMMUNITIES]), ("the graph", logits)]:
        print(f"accuracy from {source}: {np.mean((np.argmax(scores, -1) == communities)[~is_labelled]):.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=60)
    main(**vars(parser.parse_args()))

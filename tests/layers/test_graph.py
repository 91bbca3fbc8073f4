import jax
import numpy as np
import pytest

from laminax import layers as tl
from laminax.errors import LayerError
from tests.layers.contract_cases import floats
from tests.layers.running import initialised, run

NODES = floats(5, 3)  # The last has no edge.
EDGES = np.array([[0, 1], [1, 2], [3, 1], [2, 2]], np.int32)


def by_the_paper(layer, nodes, adjacency):
    kernel, bias = jax.device_get(layer.weights)
    with_loops = adjacency + np.eye(len(nodes))
    scaling = np.diag(with_loops.sum(axis=1) ** -0.5)
    return scaling @ with_loops @ scaling @ nodes @ kernel + bias


@pytest.mark.parametrize("directed", [False, True])
def test_an_edge_list_gives_what_the_normalised_matrix_does(directed):
    layer, adjacency = tl.GraphConv(4, directed=directed), np.zeros((5, 5))
    adjacency[EDGES[:, 1], EDGES[:, 0]] = 1
    nodes, edges = run(layer, (NODES, EDGES))
    expected = by_the_paper(layer, NODES, adjacency if directed else np.maximum(adjacency, adjacency.T))
    np.testing.assert_allclose(nodes, expected, atol=1e-6)
    np.testing.assert_array_equal(edges, EDGES)


def test_a_batch_of_graphs_is_padded_with_edges_of_zero_weight():
    layer, nodes, weights = (
        tl.GraphConv(4, weighted=True),
        floats(2, 5, 3),
        np.float32([[1, 2, 3, 4], [5, 0, 0, 0]]),
    )
    outputs, *_ = run(layer, (nodes, np.stack([EDGES, EDGES]), weights))
    for graph in range(2):
        adjacency = np.zeros((5, 5))
        adjacency[EDGES[:, 0], EDGES[:, 1]] = adjacency[EDGES[:, 1], EDGES[:, 0]] = weights[graph]
        np.testing.assert_allclose(outputs[graph], by_the_paper(layer, nodes[graph], adjacency), atol=1e-6)


@pytest.mark.parametrize("stranger", [-1, 5])
def test_an_edge_to_no_node_is_never_dropped_in_silence(stranger):
    inputs = NODES, np.array([[0, stranger]], np.int32)
    layer = initialised(tl.GraphConv(4, directed=True), inputs)
    with pytest.raises(LayerError, match=f"got node {stranger}, but has only 5"):
        tl.Accelerate(layer)(inputs)
    assert np.isnan(run(layer, inputs)[0]).any()


def test_edges_in_two_rows_are_refused():
    with pytest.raises(LayerError, match=r"n_edges, 2\]"):
        run(tl.GraphConv(4), (NODES, EDGES.T))

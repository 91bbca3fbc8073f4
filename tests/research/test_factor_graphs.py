import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy import linalg, optimize
from scipy.spatial.transform import Rotation

from laminax import layers as tl
from laminax import optimizers
from laminax.errors import ConfigError, DataError, TrainingError
from laminax.research import SE2, SE3, Factors, PoseGraph, Vectors, read_g2o, solve
from laminax.supervised import Loop, TrainTask


def as_matrix(pose):
    matrix = np.eye(4)
    if len(pose) == 3:
        matrix[:3, :3], matrix[:2, 3] = Rotation.from_rotvec([0, 0, pose[2]]).as_matrix(), pose[:2]
    else:
        matrix[:3, :3], matrix[:3, 3] = Rotation.from_quat(pose[3:]).as_matrix(), pose[:3]
    return matrix


def as_twist(tangent):
    x, y, z, a, b, c = [*tangent[:2], 0, 0, 0, tangent[2]] if len(tangent) == 3 else tangent
    return np.array([[0, -c, b, x], [c, 0, -a, y], [-b, a, 0, z], [0, 0, 0, 0]])


@pytest.mark.parametrize("group", [SE2(), SE3()])
def test_a_group_agrees_with_matrices(group):
    scales = np.array([0, 1e-4, 0.015, 0.03, 0.3, 1])[:, None]
    tangents = np.float32(np.random.default_rng(0).uniform(-1.7, 1.7, (6, group.n_dimensions)) * scales)

    @jax.jit
    def results(tangents):
        poses = group.exp(tangents)
        return poses, group.between(poses, poses[::-1]), group.log(poses)

    poses, between, logs = jax.device_get(results(tangents))
    matrices = np.array([linalg.expm(as_twist(it)) for it in tangents])
    np.testing.assert_allclose(list(map(as_matrix, poses)), matrices, atol=2e-6)
    np.testing.assert_allclose(
        list(map(as_matrix, between)), np.linalg.inv(matrices) @ matrices[::-1], atol=2e-6
    )
    np.testing.assert_allclose(logs, tangents, atol=2e-6)


PAIRS = np.array([[0, 0, 1, 1, 2, 3, 0], [1, 2, 2, 3, 3, 4, 4]])
PLACES = np.array([[0, 0], [2, 0], [1, 2], [3, 2], [1, 4]], np.float32)
RANGES = np.float32(np.linalg.norm(PLACES[PAIRS[0]] - PLACES[PAIRS[1]], axis=1) + np.linspace(-0.3, 0.3, 7))


def located(ranges, start=PLACES, **options):
    def residual(a, b, measured):
        return jnp.linalg.norm(a - b, axis=1, keepdims=True) - measured[:, None]

    factors = [
        Factors(residual, [("places", it) for it in PAIRS], [ranges]),
        Factors(lambda a, b: 0.5 * (a - b), [("places", [2, 3, 4])], [PLACES[2:]]),
    ]
    return solve(factors, {"places": start}, {"places": Vectors(2)}, fixed={"places": [0, 1]}, **options)


def located_by_scipy(ranges, anchors=PLACES[:2]):
    def residuals(free):
        places = np.vstack([anchors, free.reshape(3, 2)])
        distances = np.linalg.norm(places[PAIRS[0]] - places[PAIRS[1]], axis=1)
        return np.append(distances - ranges, 0.5 * (places[2:] - PLACES[2:]))

    return optimize.least_squares(
        residuals, np.float64(PLACES[2:].ravel()), "3-point", xtol=1e-14, ftol=1e-14, gtol=1e-14
    )


@pytest.mark.parametrize("method", ["levenberg_marquardt", "gauss_newton"])
def test_the_solution_is_scipys(method):
    found, expected = jax.jit(lambda it: located(it, method=method))(RANGES), located_by_scipy(RANGES)
    assert found.has_converged
    np.testing.assert_allclose(found.cost, expected.cost, rtol=1e-4)
    np.testing.assert_allclose(
        found.values["places"], np.vstack([PLACES[:2], expected.x.reshape(3, 2)]), atol=1e-3
    )


def test_gradients_through_the_solve_match_differences_of_scipys_solutions():
    probe = np.random.default_rng(0).normal(size=6)

    def score(ranges, start):
        return located(ranges, start, tolerance=1e-8).values["places"][2:].ravel() @ probe

    of_ranges, of_start = jax.jit(jax.grad(score, argnums=(0, 1)))(RANGES, PLACES)
    expected = optimize.approx_fprime(
        np.float64(np.append(RANGES, PLACES[:2])),
        lambda it: located_by_scipy(it[:7], it[7:].reshape(2, 2)).x @ probe,
        1e-4,
    )
    np.testing.assert_allclose(np.append(of_ranges, of_start[:2]), expected, atol=5e-3)
    assert not of_start[2:].any()


@pytest.mark.slow
@pytest.mark.parametrize("group", [SE2(), SE3()])
def test_gradients_through_a_solve_for_poses_match_differences_of_scipys_solutions(group):
    """One pose is the mean of three measured ones, which a parameter moves."""
    generator = np.random.default_rng(0)
    measured, motions = generator.normal(0, 0.5, (2, 3, group.n_dimensions))

    def place(amount):
        poses = group.exp(measured + amount * motions)
        factors = Factors(lambda pose, seen: group.local(seen, pose), [("pose", [0, 0, 0])], [poses])
        return solve([factors], {"pose": poses[:1]}, {"pose": group}, tolerance=1e-8).values["pose"][0, 1]

    def place_by_scipy(amount):
        inverses = [linalg.expm(-as_twist(it)) for it in measured + amount * motions]

        def residuals(tangent):
            twists = np.array([linalg.logm(it @ linalg.expm(as_twist(tangent))).real for it in inverses])
            return twists[:, [0, 1, 2, 2, 0, 1], [3, 3, 3, 1, 2, 0]].ravel()

        found = optimize.least_squares(residuals, measured[0], "3-point", ftol=1e-14, gtol=1e-12)
        return linalg.expm(as_twist(found.x))[1, 3]

    below, above = place_by_scipy(-0.01), place_by_scipy(0.01)
    expected = (below + above) / 2, (above - below) / 0.02
    np.testing.assert_allclose(jax.jit(jax.value_and_grad(place))(0.0), expected, rtol=2e-3)


def test_damping_finds_a_minimum_that_full_steps_run_away_from():
    def cost(method):
        factors = [Factors(jnp.arctan, [("x", [0])])]
        return jax.jit(lambda x: solve(factors, {"x": x}, {"x": Vectors(1)}, method=method).cost)(
            jnp.full((1, 1), 2.0)
        )

    assert cost("levenberg_marquardt") < 1e-10
    assert not cost("gauss_newton") < 1


class Integrator(tl.Layer):
    """Readings of a wheel to places along a line, through a factor that must learn the wheel's size."""

    def __init__(self):
        super().__init__()
        self.factor = tl.Serial(
            tl.Parallel(None, None, tl.Dense(1, name="wheel")), tl.Fn("Gap", lambda a, b, it: b - a - it)
        )

    def forward(self, readings):
        steps = Factors(self.factor, [("x", np.arange(len(readings)) + it) for it in (0, 1)], [readings])
        start = {"x": jnp.zeros((len(readings) + 1, 1))}
        return solve([steps], start, {"x": Vectors(1)}, fixed={"x": [0]}).values["x"][1:]


def test_a_factors_layer_is_trained_through_the_solve():
    readings = np.float32([[1], [-2], [0.5], [1]])
    task = TrainTask([(readings, np.cumsum(3 * readings, axis=0))] * 200, tl.L2Loss(), optimizers.Adam(0.1))
    Loop(model := Integrator(), task, progress=False).run(200)
    np.testing.assert_allclose(np.append(*model.named_weights().values()), [3, 0], atol=0.01)


@pytest.mark.parametrize(
    ("factors", "error", "message"),
    [
        (Factors(lambda a: a, [("x", [2])]), DataError, "from 0 to 1"),
        (Factors(lambda a: a, [("y", [0])]), ConfigError, 'no variables "y"'),
        (Factors(lambda a: a.sum(), [("x", [0])]), ConfigError, r"shape \[1, n\]"),
        (Factors(lambda a, b: a, [("x", [0])], [np.ones(2)]), DataError, "need equal lengths"),
        (Factors(lambda a: a - 1, [("x", [0])]), TrainingError, "determine every variable"),
    ],
)
def test_a_graph_that_cannot_be_solved_is_refused(factors, error, message):
    with pytest.raises(error, match=message):
        solve([factors], {"x": np.zeros((2, 1))}, {"x": Vectors(1)}, method="gauss_newton")


def test_a_start_without_a_gradient_is_refused():
    with pytest.raises(TrainingError, match="distance of zero"):
        located(RANGES, start=0 * PLACES)


def test_a_quaternion_must_have_unit_length():
    poses = np.float32([[0, 0, 0, 0, 0, 0, 1], [0, 0, 0, 0, 0, 1, 1]])
    with pytest.raises(DataError, match='Row 1 of "x"'):
        solve([Factors(SE3().log, [("x", [0])])], {"x": poses}, {"x": SE3()})


TRIANGLE = """VERTEX_SE2 10 0 0 0
VERTEX_SE2 11 1.2 0.1 2
VERTEX_SE2 12 0.4 1 -2
EDGE_SE2 10 11 1 0 2.0943951 9 1 0 4 0 25
EDGE_SE2 11 12 1 0 2.0943951 1 0 0 1 0 1
EDGE_SE2 12 10 1 0 2.0943951 1 0 0 1 0 1
"""


def test_a_triangle_closes(tmp_path):
    (tmp_path / "a.g2o").write_text("# Three poses.\r\n" + TRIANGLE, encoding="utf-8-sig")
    graph = read_g2o(tmp_path / "a.g2o")
    np.testing.assert_allclose(
        graph.whitening[0].T @ graph.whitening[0], [[9, 1, 0], [1, 4, 0], [0, 0, 25]], atol=1e-9
    )
    expected = [[0, 0, 0], [1, 0, 2 * np.pi / 3], [0.5, 0.75**0.5, -2 * np.pi / 3]]
    np.testing.assert_allclose(jax.jit(PoseGraph.solve)(graph).values["poses"], expected, atol=1e-5)


def test_a_triangle_closes_at_a_maps_coordinates(tmp_path):
    shift, lines = np.array([500_000.3, 4_649_776.7, 0]), TRIANGLE.splitlines()
    for index, words in enumerate(map(str.split, lines[:3])):
        lines[index] = " ".join([*words[:2], *map(str, np.float64(words[2:]) + shift)])
    (tmp_path / "a.g2o").write_text("\n".join(lines))
    graph = read_g2o(tmp_path / "a.g2o")
    expected = [[0, 0, 0], [1, 0, 2 * np.pi / 3], [0.5, 0.75**0.5, -2 * np.pi / 3]]
    np.testing.assert_allclose(graph.solve().values["poses"] - shift, expected, atol=1e-4)
    assert jax.jit(PoseGraph.solve)(graph).cost < 1e-8


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("VERTEX_SE2 13 0 0", "takes 4 numbers, got 3"),
        ("VERTEX_SE2 13 0 0,5 0", "0,5"),
        ("VERTEX_SE2 13 0 nan 0", "not finite"),
        ("VERTEX_SE2 1.5 0 0 0", "not the id"),
        ("VERTEX_SE2 12 0 0 0", "a second time"),
        ("VERTEX_XY 13 0 0", "VERTEX_XY"),
        ("VERTEX_SE3:QUAT 13 0 0 0 0 0 0 1", "mixes"),
        ("EDGE_SE2 10 99 1 0 0 1 0 0 1 0 1", "pose 99"),
        ("EDGE_SE2 10 11 1 0 0 1 5 0 1 0 1", "positive semi-definite"),
        ("FIX 7", "pose 7"),
    ],
)
def test_a_malformed_file_is_refused_with_its_line(tmp_path, line, message):
    (tmp_path / "a.g2o").write_text(TRIANGLE + line)
    with pytest.raises(DataError, match=rf"a\.g2o, line 7: .*{message}"):
        read_g2o(tmp_path / "a.g2o")


@pytest.mark.peers
def test_poses_in_space_end_at_gtsams_cost(tmp_path):
    gtsam = pytest.importorskip("gtsam")
    generator, group = np.random.default_rng(0), SE3()
    truth = group.exp(generator.normal(size=(20, 6)))

    def noisy(pose, scale):
        return " ".join(map(str, np.asarray(group.retract(pose, generator.normal(0, scale, 6)))))

    information = " ".join(map(str, (np.diag([1.0, 2, 3, 40, 50, 60]) + 0.3)[np.triu_indices(6)]))
    lines = [f"VERTEX_SE3:QUAT {index} {noisy(pose, 0.2)}" for index, pose in enumerate(truth)]
    for a, b in [(index, (index + gap) % 20) for index in range(20) for gap in (1, 7)]:
        lines.append(f"EDGE_SE3:QUAT {a} {b} {noisy(group.between(truth[a], truth[b]), 0.05)} {information}")
    (path := tmp_path / "a.g2o").write_text("\n".join(lines) + "\n")
    graph, initial = gtsam.readG2o(str(path), True)
    expected = graph.error(gtsam.LevenbergMarquardtOptimizer(graph, initial).optimize())
    np.testing.assert_allclose(jax.jit(PoseGraph.solve)(read_g2o(path)).cost, expected, rtol=1e-4)


def test_a_variable_in_tiny_units_is_found():
    found = solve(
        [Factors(lambda a: (a - 1e6) * 1e-6, [("x", [0])])], {"x": np.zeros((1, 1))}, {"x": Vectors(1)}
    )
    np.testing.assert_allclose(found.values["x"], 1e6, rtol=1e-5)

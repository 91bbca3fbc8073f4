import subprocess
import sys

import jax
import numpy as np
import pytest

from laminax import fastmath, trees
from laminax.errors import ConfigError, MissingExtraError, import_extra


def test_importing_layers_loads_nothing_heavy_and_starts_no_backend():
    script = """
import sys, laminax
assert "jax" not in sys.modules
import laminax.layers, jax
jax.config.update("jax_num_cpu_devices", 2)  # Refused once a backend has started.
print(*{name.partition(".")[0] for name in sys.modules})
"""
    loaded = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert not {"huggingface_hub", "optax", "tokenizers", "typer", "tensorflow", "torch"} & set(
        loaded.split()
    )


def test_psum_sums_a_mapped_batch_and_leaves_a_whole_one():
    assert jax.vmap(lambda x: fastmath.psum(x, "batch"), axis_name="batch")(np.arange(3)).tolist() == [3] * 3
    assert jax.jit(lambda x: fastmath.psum(x.sum(), "batch"))(np.arange(3)) == 3


def test_only_jax_can_be_the_backend():
    with fastmath.use_backend(fastmath.Backend.JAX):
        assert fastmath.numpy is jax.numpy
    with pytest.raises(ConfigError, match="tensorflow-numpy"), fastmath.use_backend(fastmath.Backend.TFNP):
        pass


def test_derived_keys_differ_and_are_the_same_under_jit():
    key = fastmath.random.get_prng(5)
    keys = jax.jit(jax.vmap(lambda number: fastmath.random.derive(key, number)))(np.arange(10_000))
    assert len(np.unique(keys, axis=0)) == 10_000
    np.testing.assert_array_equal(keys[77], fastmath.random.derive(key, 77))


@pytest.mark.parametrize(
    ("other", "difference"),
    [
        ({"a": (np.zeros(2), 5)}, None),
        ({"a": [np.zeros(2), 1]}, "a: a tuple on the left, a list on the right"),
        ({"a": (np.zeros(2, np.int8), 1)}, "a/0: float64[2] on the left, int8[2] on the right"),
        ({"a": (np.zeros(2),)}, "a/1: only on the left"),
        ({"a": (np.zeros(2), 1), "b": ()}, "b: only on the right"),
    ],
)
def test_the_first_difference_between_trees_is_named(other, difference):
    assert trees.first_difference({"a": (np.zeros(2), 1)}, other) == difference


def test_a_leafs_key_does_not_depend_on_the_other_leaves():
    few, more = (trees.key_per_leaf(fastmath.random.get_prng(0), dict.fromkeys(it, 0)) for it in ("b", "ab"))
    assert few["b"].tolist() == more["b"].tolist() != more["a"].tolist()


def test_a_missing_extra_says_how_to_install_it():
    with pytest.raises(
        MissingExtraError, match=r'Drawing needs absent. Install it with: pip install "laminax\[plot\]"'
    ):
        import_extra("absent.module", "plot", "Drawing")


def test_a_truncated_entry_of_the_compilation_cache_is_replaced(tmp_path):
    script = f"""
import jax, laminax
laminax.cache_compilations({str(tmp_path)!r})
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
print(jax.jit(abs)(-3))
"""

    def run():
        ended = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True)
        assert (ended.stdout, ended.stderr) == ("3\n", "")

    run()
    (entry,) = tmp_path.glob("jit_abs-*-cache")
    entry.write_bytes(entry.read_bytes()[:20])
    run()
    assert entry.stat().st_size > 20
    run()

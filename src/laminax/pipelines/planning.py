"""What a configured run would need on each device, from its step compiled on shapes alone."""

import contextlib
import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp

from laminax import ops, shapes, trees
from laminax.compiling.collectives import Traffic, traffic_of
from laminax.config import bindings
from laminax.errors import ConfigError
from laminax.layers import Layer, WeightedCategoryCrossEntropy
from laminax.layers.base.calls import Named
from laminax.optimizers import Adafactor
from laminax.optimizers.optax_wrapper import as_optimizer
from laminax.pipelines.training import configured_inputs
from laminax.runs.record import TRAIN
from laminax.supervised import trainer_lib
from laminax.supervised.feeds import Batch, Feed
from laminax.supervised.flops import count_flops
from laminax.supervised.monitor import StepMonitor
from laminax.supervised.objective import Objective
from laminax.supervised.padding import Padding
from laminax.supervised.sharding import Placement
from laminax.supervised.state import TaskState, TrainState
from laminax.supervised.step import TrainStep
from laminax.supervised.trainer import seed_everything
from laminax.trees import Tree

_LOOP = "laminax.supervised.training.Loop"


@dataclasses.dataclass(frozen=True, repr=False)
class Plan:
    """One training step. Sizes are in bytes on each device, and `flops` is for all of them together."""

    mesh: dict[str, int]
    n_weights: int
    batch: Any
    weights: int
    weight_copy: int  # A step overwrites the weights that it trains, so the model keeps its own.
    slots: int  # With the weights' moving average, if one is kept.
    activations: int  # All else that a step holds at its peak, such as gradients and gathered weights.
    traffic: Traffic
    flops: int

    @property
    def memory(self) -> int:
        return self.weights + self.weight_copy + self.slots + self.activations

    def __repr__(self) -> str:
        n_devices, (traffic, is_exact) = math.prod(self.mesh.values()), self.traffic
        axes = " x ".join(f"{size} ({axis})" for axis, size in self.mesh.items())
        return "\n".join(
            [
                f"{self.n_weights:,} weights, on a mesh of {axes} devices.",
                f"A batch is {shapes.describe(self.batch)}.",
                "\nMemory on each device",
                _gigabytes("weights", self.weights),
                _gigabytes("the model's copy of them", self.weight_copy),
                _gigabytes("optimizer slots", self.slots),
                _gigabytes("activations and gradients", self.activations),
                _gigabytes("total", self.memory),
                "\nCollectives on each device, in a step",
                *(_gigabytes(kind, size) for kind, size in traffic.items()),
                _gigabytes("total" if is_exact else "at least", sum(traffic.values())),
                "\nFLOPs of a step",
                f"  {'all devices':26}{self.flops:11.3e}",
                f"  {'an even share':26}{self.flops / n_devices:11.3e}",
            ]
        )


def _gigabytes(name: str, n_bytes: int) -> str:
    return f"  {name:26}{n_bytes / 1e9:11,.3f} GB"


def simulate_devices(n_devices: int) -> None:
    """Makes JAX see this many CPU devices and no others, if it has not looked for its devices yet."""
    with contextlib.suppress(RuntimeError):  # Then `plan` says so, if there are too few.
        jax.config.update("jax_num_cpu_devices", n_devices)
        jax.config.update("jax_platforms", "cpu")


def plan(n_devices: int | None = None) -> Plan:
    """Compiles the configured run's step for `n_devices` of JAX's devices, by default all.

    No weight is allocated, and nothing is run. Of the data, only the first batch is read.
    """
    if bindings.value(f"{TRAIN}.agent"):
        raise ConfigError("A plan is for supervised training, but this config trains an agent.")
    placement = Placement(
        n_devices or _setting("n_devices"), _setting("model_axis_size"), _setting("sharding")
    )
    model, inputs = trainer_lib.make_model_and_inputs(bindings.value(f"{TRAIN}.model"), configured_inputs)
    batch = Feed(inputs.train_stream(placement.n_devices), "training").peek()
    step = _configured_step(model, batch)
    state = _state_as_shapes(step)
    places, settings = state.shardings(placement), StepMonitor(step, None, 1).hyperparameters(1)
    state = jax.tree.map(_on, state, places)
    batch = placement.split(Padding(step.objective, placement, step)(batch))

    def run(moving: TrainState, frozen: Named, *arguments: Any) -> Tree:
        state, report = step(moving.replace(weights=moving.weights | frozen), *arguments)
        return _split(state, step)[0], report

    out_shardings = _split(places, step)[0], placement.replicated
    program = jax.jit(run, donate_argnums=0, out_shardings=out_shardings, keep_unused=True)
    moving, frozen = _split(state, step)
    compiled: Any = program.lower(moving, frozen, batch, settings).compile(_compiler_options(placement))
    memory = compiled.memory_analysis()
    total = memory.argument_size_in_bytes + memory.temp_size_in_bytes
    total += memory.output_size_in_bytes - memory.alias_size_in_bytes
    weights, slots = _bytes_on_a_device(state.weights), _bytes_on_a_device((state.tasks, state.average))
    return Plan(
        mesh=dict(placement.mesh.shape),
        n_weights=trees.count(state.weights),
        batch=shapes.signature(batch),
        weights=weights,
        weight_copy=_bytes_on_a_device(moving.weights),
        slots=slots,
        activations=total - weights - slots,
        traffic=traffic_of(compiled.as_text()),
        flops=count_flops(step, state, batch, settings),
    )


def _compiler_options(placement: Placement) -> dict[str, Any]:
    # For a CPU, XLA would join all gradients into one all-reduce, so each device would hold them whole.
    passes = ["cpu-all-reduce-combiner"]
    if placement.is_on_cpu and jax.__version_info__ < (0, 12):
        passes.append("cse_barrier_expander")  # It runs too early there, and so undoes `Remat`.
    return {
        # The machine code is never run, and optimising it changes no buffer.
        "xla_backend_optimization_level": 0,
        "xla_llvm_disable_expensive_passes": True,
        "xla_disable_hlo_passes": ",".join(passes),
    }


def _setting(name: str) -> Any:
    return bindings.value(f"{_LOOP}.{name}", bindings.default_of(f"{_LOOP}.{name}"))


def _configured_step(model: Layer, batch: Batch) -> TrainStep:
    loss = trainer_lib.instantiate(bindings.value(f"{TRAIN}.loss_fn", WeightedCategoryCrossEntropy))
    optimizer = as_optimizer(trainer_lib.instantiate(bindings.value(f"{TRAIN}.optimizer", Adafactor)))
    objective = Objective(model, [loss])
    objective.init_shapes(batch, seed_everything(None))
    settings = map(_setting, ("n_microbatches", "precision", "ema_decay", "skip_spikes"))
    return TrainStep(objective, optimizer, 0, *settings)


def _state_as_shapes(step: TrainStep) -> TrainState:
    layer, zero = step.objective.layer, jnp.int32(0)

    def start(weights: Named, layer_state: Named) -> TrainState:
        task = TaskState(zero, step.update_rule.initial_slots(weights), {}, {})
        average = {it: ops.upcast(weights[it]) for it in step.trainable if step.ema_decay is not None}
        moments = {"0": step.spikes.initial_moments()} if step.spikes else {}
        return TrainState(zero, seed_everything(None), weights, layer_state, (task,), average, moments)

    return jax.eval_shape(start, layer.named_weights(), layer.named_state())


def _split(state: TrainState, step: TrainStep) -> tuple[TrainState, Named]:
    """As in a `Loop`, frozen weights enter the step apart from the rest, and do not come out."""
    frozen = dict(state.weights)
    return state.replace(weights={path: frozen.pop(path) for path in step.trainable}), frozen


def _on(value: Any, sharding: Any) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(value.shape, value.dtype, sharding=sharding)


def _bytes_on_a_device(values: Tree) -> int:
    return sum(
        math.prod(it.sharding.shard_shape(it.shape)) * it.dtype.itemsize for it in jax.tree.leaves(values)
    )

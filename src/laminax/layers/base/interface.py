"""`Layer`: a description of a pure function, and the weights that `init` made for it."""

from __future__ import annotations

import functools
import random as python_random
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import jax
import numpy as np

from laminax import shapes
from laminax.arguments import PathLike
from laminax.errors import LayerError
from laminax.fastmath import random
from laminax.layers.base import blame, caches, custom_gradient, files, frames, initialization, policy, tree
from laminax.layers.base.summary import Summary, summarize
from laminax.layers.base.tree import Kind
from laminax.trees import Tree

EMPTY_WEIGHTS = EMPTY_STATE = tree.EMPTY


class _SetByConstructor:
    def __get__(self, layer: Any, kind: type) -> Any:
        if layer is None:
            return self
        raise LayerError(f"{kind.__name__}.__init__ must call super().__init__().")


class Layer:
    """A function from `n_in` values to `n_out`, with weights, state and randomness.

    A subclass defines `forward`, and `init_weights_and_state` if it has weights or state of its own. Layers
    held in its attributes are its sublayers: they are initialised, trained and saved with it.

    >>> class Scale(Layer):
    ...     def init_weights_and_state(self, input_signature):
    ...         self.weights = np.full(input_signature.shape[-1], 2.0)
    ...     def forward(self, x):
    ...         return x * self.weights
    >>> layer, x = Scale(), np.ones(3)
    >>> _ = layer.init(shapes.signature(x))
    >>> to_list(layer(x))
    [2.0, 2.0, 2.0]
    """

    weight_names: Sequence[str] = ()  # The last segment of each own weight's path; indices if not given.
    state_names: Sequence[str] = ()

    _is_transparent: ClassVar[bool] = False  # Adds nothing to paths unless it is named.
    _unwrapped: tuple[Kind, ...] = ()  # Which of its one sublayer's values it shows with no tuple round them.
    _sublayers: Sequence[Layer] = ()
    _built_mode = "train"
    _rng: jax.Array | None = None
    _is_initialized = False
    _input_signature: Tree = None
    _n_in: Any = _SetByConstructor()
    _name: Any = _SetByConstructor()
    _stored: Any = _SetByConstructor()

    def __init__(
        self,
        n_in: int = 1,
        n_out: int = 1,
        name: str | None = None,
        sublayers_to_print: Sequence[Layer] | None = None,
    ) -> None:
        self._n_in, self._n_out = n_in, n_out
        self._name = name or self._kind
        self._sublayers_to_print = sublayers_to_print
        self._stored = dict.fromkeys(tree.KINDS, tree.EMPTY)
        self._built_at = blame.building_line(self)

    # What a subclass defines.

    def forward(self, inputs: Any) -> Any:
        """Computes the outputs: a bare value if there is one, a tuple otherwise; the inputs likewise."""
        raise LayerError("does not define forward.")

    def init_weights_and_state(self, input_signature: Any) -> None:
        """Sets `self.weights` and `self.state` for inputs of this signature, drawing on `self.rng`."""

    @property
    def has_backward(self) -> bool:
        """Whether gradients come from `backward` and not from differentiating `forward`."""
        return False

    def backward(
        self, inputs: Any, output: Any, grad: Any, weights: Tree, state: Tree, new_state: Tree, rng: jax.Array
    ) -> tuple[Tree, Tree]:
        """The gradients of the inputs and of the weights, given `grad`, that of the output."""
        raise LayerError("says that it has a backward, but does not define one.")

    def rows_and_length(self, inputs: Any) -> tuple[int, int]:
        """How many sequences and positions the inputs hold. Only a layer with a decoding cache is asked."""
        return jax.tree.leaves(inputs)[0].shape[:2]

    # Attributes.

    @property
    def name(self) -> str:
        return self._name

    @property
    def n_in(self) -> int:
        return self._n_in

    @property
    def n_out(self) -> int:
        return self._n_out

    @property
    def sublayers(self) -> list[Layer]:
        """The layers in `self._sublayers` if that is set, and otherwise those in any attribute."""
        if "_sublayers" in vars(self):
            return list(self._sublayers)
        held = _layers_in(
            [it for key, it in vars(self).items() if key not in ("_stored", "_sublayers_to_print")]
        )
        return list({id(layer): layer for layer in held}.values())

    @property
    def mode(self) -> str:
        """The mode of the call, if it chose one, and otherwise the mode that the layer was built with."""
        return self._mode

    @mode.setter
    def mode(self, mode: str) -> None:
        for layer in [it for it, _ in tree.walk(self)] if self._is_transparent else [self]:
            layer._mode = mode

    @property
    def _mode(self) -> str:  # Layers written for Trax keep their mode here, so they too follow the call's.
        return policy.current().mode or self._built_mode

    @_mode.setter
    def _mode(self, mode: str) -> None:
        self._built_mode = mode

    @property
    def weights(self) -> Tree:
        """Nested weights: the layer's own, if it has any, then an entry for each sublayer.

        Inside its own methods, a layer that has weights of its own sees just those.
        """
        return self._get("weights")

    @weights.setter
    def weights(self, weights: Tree) -> None:
        self._set("weights", weights)

    @property
    def state(self) -> Tree:
        """What the layer updates itself, such as running means; nested like `weights`."""
        return self._get("state")

    @state.setter
    def state(self, state: Tree) -> None:
        self._set("state", state)

    @property
    def rng(self) -> jax.Array:
        """Inside the layer's methods, a key that no other call gets; outside, its calls' default key."""
        call, frame = frames.running(self), frames.frame.get()
        if call and call.key is None and frame:
            call.key = frame.next_key()
        key = call.key if call else self._rng
        return jax.device_put(np.zeros(2, np.uint32)) if key is None else key

    @rng.setter
    def rng(self, rng: jax.Array) -> None:
        if call := frames.running(self):
            call.key = rng
        else:
            self._rng = rng

    def named_weights(self) -> dict[str, jax.Array]:
        """Every weight under its path, such as `block_3/attention/query/kernel`."""
        return tree.by_path(self, "weights", lambda layer: frames.read(layer, "weights"))

    def named_state(self) -> dict[str, jax.Array]:
        """Every array of state under its path, decoding caches aside."""
        return tree.by_path(self, "state", lambda layer: caches.without_caches(frames.read(layer, "state")))

    # Calling.

    def __call__(
        self,
        x: Any = (),
        weights: Tree = None,
        state: Tree = None,
        rng: jax.Array | None = None,
        *,
        mode: str | None = None,
        precision: str | None = None,
    ) -> Any:
        """Runs the layer, by default on its own weights, state and key, and keeps the new state."""
        frame = frames.frame.get()
        is_covered = frame is not None and frame.covers(self)
        if is_covered and all(option is None for option in (weights, state, rng, mode, precision)):
            return self._run(x)
        if frame and not is_covered and weights is None:
            self._refuse_as_stranger(x)
        if rng is None and frame:
            rng = frame.next_key()
        outputs, new_state = self.forward_with_state(x, weights, state, rng, mode=mode, precision=precision)
        if is_covered or not (frame or frames.has_tracers(new_state)):
            self._distribute("state", new_state)
        return outputs

    def pure_fn(
        self,
        x: Any,
        weights: Tree,
        state: Tree,
        rng: jax.Array | None,
        use_cache: bool = False,
        *,
        mode: str | None = None,
        precision: str | None = None,
    ) -> tuple[Any, Tree]:
        """`(outputs, new_state)`, with no object changed: safe under `jit`, `grad`, `vmap` and threads.

        `use_cache` is accepted from programs written for Trax; shared layers need no help here.
        """
        key = self.rng if rng is None else rng
        with policy.using(mode, precision), frames.opened(self, weights, state, key):
            return self._run(frames.on_device(x), key), self._nested("state")

    def forward_with_state(
        self, x: Any, weights: Tree = None, state: Tree = None, rng: jax.Array | None = None, **options: Any
    ) -> tuple[Any, Tree]:
        """`pure_fn`, with the layer's own values as defaults."""
        weights = self._nested("weights") if weights is None else weights
        state = self._nested("state") if state is None else state
        return self.pure_fn(x, weights, state, rng, **options)

    # Setting up.

    def init(
        self,
        input_signature: Tree,
        rng: jax.Array | None = None,
        use_cache: bool = False,
        *,
        reset: bool = False,
    ) -> tuple[Tree, Tree]:
        """Gives weights and state to the layers that have none, or to all if `reset`, and returns them.

        Each layer's key derives from `rng` and its path. With no `rng`, Python's `random` picks one.
        """

        def key() -> jax.Array:
            chosen = self._rng if rng is None else rng
            return random.get_prng(python_random.getrandbits(31)) if chosen is None else chosen

        initialization.initialize(self, input_signature, key, reset)
        return self._nested("weights"), self._nested("state")

    def output_signature(self, input_signature: Tree) -> Tree:
        """The signature of the outputs. Needs no `init`, and computes nothing."""
        return initialization.infer(self, input_signature)[1]

    def weights_and_state_signature(self, input_signature: Tree) -> tuple[Tree, Tree]:
        """The signatures of what `init` would return."""
        scratch, _ = initialization.infer(self, input_signature)
        return shapes.signature((scratch._nested("weights"), scratch._nested("state")))

    def summary(self, input_signature: Tree) -> Summary:
        """A table of each layer's path, inputs, outputs and weight count. Allocates no weights."""
        return summarize(self, input_signature)

    def init_from_file(
        self,
        file_name: PathLike,
        weights_only: bool = False,
        input_signature: Tree = None,
        *,
        partial: bool = False,
    ) -> tuple[Tree, Tree]:
        """Loads a file from `save_to_file`, a run folder, one of its checkpoints, or a checkpoint of Trax's.

        It loads all or nothing, and names each missing, extra or misshapen weight. With `partial` it loads
        those that fit, and reports the rest.
        """
        files.load_into(self, file_name, weights_only, input_signature, partial)
        return self.weights, self.state

    def save_to_file(
        self, file_name: PathLike, weights_only: bool = False, input_signature: Tree = None
    ) -> None:
        """Writes the weights and state, by path, as one safetensors file."""
        files.save(self, file_name, weights_only, input_signature)

    def __repr__(self) -> str:
        counts = "".join(f"_{side}{n}" for side, n in (("in", self.n_in), ("out", self.n_out)) if n != 1)
        shown = self.sublayers if self._sublayers_to_print is None else self._sublayers_to_print
        lines = [f"  {line}\n" for layer in shown for line in repr(layer).splitlines()]
        return self.name + counts + ("[\n" + "".join(lines) + "]" if lines else "")

    # The rest serves the other files of this package.

    @property
    def _kind(self) -> str:
        return type(self).__name__

    @property
    def _has_setup(self) -> bool:
        return type(self).init_weights_and_state is not Layer.init_weights_and_state

    @property
    def _may_be_given_state(self) -> bool:
        return hasattr(self, "decode")

    @property
    def _is_pending(self) -> bool:
        return self._has_setup and not self._is_initialized

    def _run(self, inputs: Any, key: jax.Array | None = None) -> Any:
        """`forward`, inside a frame that covers this layer."""
        filling = frames.initializer.get()
        with blame.blaming(self, inputs), frames.setting(frames.call, frames.Call(self, key)):
            if (
                self.n_in > 1
                and (n_given := len(inputs) if isinstance(inputs, tuple | list) else 1) < self.n_in
            ):
                raise LayerError(f"needs {self.n_in} values on the stack, got {n_given}.")
            run = functools.partial(self._dispatch, inputs)
            return filling.watching(self, inputs, run) if filling else run()

    def _dispatch(self, inputs: Any) -> Any:
        if self.weight_names and tree.is_empty(frames.read(self, "weights")):
            raise blame.not_initialized()
        if self.mode == "predict" and hasattr(self, "decode"):
            return caches.decode(self, inputs)
        if self.has_backward and not frames.initializer.get():
            return custom_gradient.forward_with_custom_gradient(self, inputs)
        return self.forward(inputs)

    def _refuse_as_stranger(self, inputs: Any) -> None:
        for layer, _ in tree.walk(self):
            if jax.tree.leaves(layer._stored) or (layer._is_pending and not layer._is_transparent):
                raise LayerError(
                    f"calls {self.name} on {shapes.describe(inputs)}, but does not hold it, so its weights "
                    "would never be trained or saved.",
                    "Keep it in an attribute. To use it as a constant, pass weights= in the call.",
                )

    def _nested(self, kind: Kind) -> Tree:
        return tree.nest(self, kind, lambda layer: frames.read(layer, kind))

    def _distribute(self, kind: Kind, nested: Tree) -> None:
        for layer, own in tree.unnest(self, nested, kind):
            frames.write(layer, kind, own)

    def _get(self, kind: Kind) -> Tree:
        own = frames.read(self, kind)
        return own if frames.running(self) and not tree.is_empty(own) else self._nested(kind)

    def _set(self, kind: Kind, value: Tree) -> None:
        filling, is_setting_up = frames.initializer.get(), frames.frame.get() is None
        if not frames.running(self):
            self._distribute(kind, value)
        elif filling and is_setting_up:
            filling.take(self, kind, value)
        elif tree.is_empty(frames.read(self, kind)):
            self._distribute(kind, value)
        else:
            frames.write(self, kind, value)


def _layers_in(value: Any) -> Iterator[Layer]:
    if isinstance(value, Layer):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _layers_in(item)


def to_list(outputs: Any) -> Any:
    """Outputs as Python lists, for printing and comparing."""
    return [to_list(output) for output in outputs] if isinstance(outputs, tuple | list) else outputs.tolist()

"""A model: a function, and the arrays that it takes, as one pytree."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax

from jaxflow.core.arguments import integer
from jaxflow.core.device import is_traced
from jaxflow.core.errors import UsageError
from jaxflow.core.files import PathLike
from jaxflow.core.keys import Seed
from jaxflow.core.paths import Paths, StorageOptions, locate
from jaxflow.train.aliases import Applied, Array, Batch, Data, Module, Outputs, Params, PyTree, State
from jaxflow.train.axes import on_either_axes
from jaxflow.train.hooks import Callback
from jaxflow.train.model import adapters, freezing, weights
from jaxflow.train.model.names import array_names
from jaxflow.train.model.staleness import inference
from jaxflow.train.predict import predict

_UNCHANGED: Any = object()


@dataclass(frozen=True)
class _Stateless:
    apply: Callable[..., Outputs]

    def __call__(self, params: Params, state: State, x: Batch, *, key: Array, training: bool) -> Applied:
        return self.apply(params, x), state

    def user_functions(self) -> list[object]:
        return [self.apply]


class _PartlyFrozen(NamedTuple):
    """What a model's tree structure holds in place of its function, after `train_only`."""

    forward: Callable[..., Applied]
    patterns: freezing.Patterns


@jax.tree_util.register_pytree_with_keys_class
class Model:
    """A function and its parameters, as one immutable pytree. The function takes `(params, x)`, with `x` a batch.

    For dropout or batch norm, use `Model.stateful`. For a library's module, use `from_flax` or `from_equinox`.

    Examples:
        >>> model = jf.Model(lambda params, x: x * params["scale"], {"scale": jnp.float32(2)})
        >>> model(jnp.arange(3)).tolist()
        [0.0, 2.0, 4.0]
        >>> model.replace(params={"scale": jnp.float32(3)}).predict(np.arange(3)).tolist()
        [0.0, 3.0, 6.0]
    """

    __slots__ = ("__weakref__", "_forward", "_params", "_patterns", "_state")

    _patterns: freezing.Patterns

    def __new__(cls, *arguments: object, **named: object) -> "Model":
        model = object.__new__(cls)
        model._patterns = ()  # here, since a model that an earlier release pickled has none
        return model

    def __init__(self, apply: Callable[[Params, Batch], Outputs], params: Params) -> None:
        _check_parts(apply, params, None)
        self._forward: Any = _Stateless(apply)
        self._params = params
        self._state: State = None

    @classmethod
    def stateful(cls, apply: Callable[..., Applied], params: Params, state: State) -> "Model":
        """A model with batch norm or dropout: `apply(params, state, x, *, key, training)`.

        It returns `(outputs, state)`. `training` is a Python bool, and `state` gets no gradient.
        """
        _check_parts(apply, params, state)
        return cls.tree_unflatten(apply, (params, state))

    @classmethod
    def from_flax(cls, module: Module, variables: PyTree = None, *, call: adapters.Call = None) -> "Model":
        """A model from an NNX module, or from a Linen module and its `variables`. Neither is changed.

        Each call sets the module's mode and reseeds its random streams. By default it is `module(x)`,
        with any argument such as `train` or `deterministic` filled in. For another signature, give
        `call(module, x, *, key, training)`, which returns the outputs; a Linen module arrives bound.
        """
        return cls.stateful(*adapters.flax_parts(module, variables, call))

    @classmethod
    def from_equinox(cls, module: Module, state: State = None, *, call: adapters.Call = None) -> "Model":
        """A model from an Equinox module, with its `eqx.nn.State` if it has batch norm.

        By default the module takes one example, as `module(x)` or `module(x, state)`, with its own `key`
        if it accepts one, and is mapped over the batch. Otherwise give `call(module, x, *, key, training)`,
        which takes the whole batch. With a state, `call` also gets `state=` and returns `(outputs, state)`.
        """
        return cls.stateful(*adapters.equinox_parts(module, state, call))

    def unwrap(self) -> Module:
        """Return the Flax or Equinox object that this model was made from, with the model's present weights.

        That is an NNX module, a Linen dict of variables, an Equinox module, or `(module, state)`. It is in the
        mode, training or inference, that it was given in.
        """
        if not hasattr(self._forward, "unwrap"):
            raise UsageError("Only a model made by from_flax or from_equinox can be unwrapped. Read .params.")
        return self._forward.unwrap(self._params, self._state)

    @property
    def params(self) -> Params:
        """The arrays that an optimiser trains, and any that `train_only` has frozen."""
        return self._params

    @property
    def state(self) -> State:
        """The other arrays, such as batch norm's statistics; `None` for a plain function."""
        return self._state

    def replace(self, *, params: Params = _UNCHANGED, state: State = _UNCHANGED) -> "Model":
        """The same function with other parameters or state."""
        params = self._params if params is _UNCHANGED else params
        return self.tree_unflatten(self._static, (params, self._state if state is _UNCHANGED else state))

    def train_only(self, *patterns: str) -> "Model":
        """Freeze all parameters but those whose names match one of the `fnmatch` patterns, and return that model.

        The names are those of `save_weights`. Frozen parameters get no gradient and no optimiser state, `fit`
        does not copy them, and a checkpoint holds only their digests. `train_only("*")` trains all again.

        Examples:
            >>> model = jf.models.mlp([4, 8, 2]).train_only("1.*")
            >>> model
            Model(58 parameters, of which 18 are trained, 0 values of state)
        """
        static = _PartlyFrozen(self._forward, freezing.checked(patterns, self._forward, self._params))
        return self.tree_unflatten(static, (self._params, self._state))

    @property
    def _trained(self) -> Params:
        """`params`, with None for each that is frozen. It is what an optimiser sees."""
        return self._parted()[0]

    def _parted(self) -> tuple[Params, Params]:
        return freezing.parted(self._patterns, self._forward, self._params)

    def _with_trained(self, trained: Params) -> "Model":
        return self.replace(params=freezing.filled(trained, self._params) if self._patterns else trained)

    @property
    def _static(self) -> object:
        return _PartlyFrozen(self._forward, self._patterns) if self._patterns else self._forward

    def __call__(self, x: Batch) -> Outputs:
        """The outputs for a batch, in inference mode."""
        return self.apply(x)[0]

    def apply(
        self, x: Batch, *, key: jax.Array | None = None, training: bool = False
    ) -> tuple[Outputs, "Model"]:
        """Run the model on a batch, and return `(outputs, model)`, where the model holds its new state.

        With `training=True` it needs a `key`, unless the model is a plain function. Inference uses a fixed key.
        """
        if key is None and not isinstance(self._forward, _Stateless):
            if training:
                raise UsageError(
                    "This model needs a key in training mode, or dropout would repeat itself.\n"
                    "    write:  outputs, model = model.apply(x, key=key, training=True)"
                )
            key = jax.random.key(0)

        def forward(held: PyTree, x: Batch) -> Applied:
            params, state, key = held
            return self._forward(params, state, x, key=key, training=training)

        params = self._params
        if self._patterns and is_traced(params):
            trained, frozen = self._parted()
            params = freezing.filled(trained, jax.lax.stop_gradient(frozen))
        result = on_either_axes(forward, (params, self._state, key), x)
        if not isinstance(result, tuple) or len(result) != 2:
            raise UsageError(
                f"The function of Model.stateful must return (outputs, state), not {type(result).__name__}."
            )
        outputs, state = result
        before, after = jax.tree.structure(self._state), jax.tree.structure(state)
        if before != after:
            raise UsageError(
                f"A model must return state with the structure it was given, but {before} became {after}. "
                "Create all of the state before making the Model."
            )
        return outputs, self.replace(state=state)

    def predict(
        self,
        data: Data,
        *,
        batch_size: int | None = None,
        steps: int | None = None,
        seed: Seed = 0,
        callbacks: Sequence[Callback] = (),
    ) -> Outputs:
        """The outputs for every row of `data`, in order, as NumPy arrays.

        `data` is the input (an array or a pytree of them, read 32 rows at a time by default) or a
        dataset of batches. With `batch_size`, a dataset is batched first. Of a dataset's tuples
        `(x, y)` only `x` is used, and the padded rows of `Masked` batches are dropped. `steps` limits
        the number of batches, and `seed` is that of the dataset's random stages.
        """
        return predict(inference(self), self, data, batch_size, steps, seed, callbacks)

    def load_weights(
        self,
        path: Paths,
        *,
        rename: weights.Rename | None = None,
        strict: bool = True,
        storage_options: StorageOptions = None,
    ) -> "Model":
        """Return a copy of the model with the weights of a safetensors file.

        Each array keeps the dtype and sharding that it has in this model.

        Args:
            path: A path or URL of a file, of a Hugging Face folder or of its index, or a glob of files.
            rename: `rename(name, array)` gets each of the file's tensors, and returns the model's
                `(name, array)`, a dict of several, or None to leave it out.
            strict: With False, arrays that the file lacks keep their values, and tensors that the model lacks
                are ignored. A wrong shape is always an error.
            storage_options: For fsspec, if `path` is a URL.

        Examples:
            >>> jf.Model(jnp.dot, {"w": jnp.ones((2, 3))}).save_weights("dense.safetensors")
            >>> model = jf.Model(jnp.dot, {"kernel": jnp.zeros((3, 2))})
            >>> model = model.load_weights("dense.safetensors", rename=lambda name, array: ("kernel", array.T))
            >>> float(model.params["kernel"].sum())
            6.0
        """
        leaves = weights.load(self._named_arrays(), path, rename, strict, storage_options)
        return jax.tree.structure(self).unflatten(leaves)

    def save_weights(
        self, path: PathLike, *, max_shard_bytes: int = 5 * 10**9, storage_options: StorageOptions = None
    ) -> None:
        """Write the parameters and the state as plain safetensors, under dotted names such as `layers.0.bias`.

        A `path` that ends in `.safetensors` is one file. Any other is a folder as Hugging Face lays it out,
        with files of at most `max_shard_bytes`. If the model spans processes, all must call this.
        """
        most = integer(max_shard_bytes, "max_shard_bytes", 1)
        weights.save(self._named_arrays(), locate(path, storage_options), most)

    def _named_arrays(self) -> dict[str, Array]:
        names = array_names(self._forward, self._params, self._state)
        return dict(zip(names, jax.tree.leaves(self), strict=True))

    def _user_functions(self) -> list[object]:
        """The code that a call runs, and so the way to the variables that it reads."""
        forward = self._forward
        return forward.user_functions() if hasattr(forward, "user_functions") else [forward]

    def __repr__(self) -> str:
        def count(tree: PyTree) -> int:
            return sum(getattr(leaf, "size", 1) for leaf in jax.tree.leaves(tree))

        trained = f"of which {count(self._trained):,} are trained, " if self._patterns else ""
        return f"Model({count(self._params):,} parameters, {trained}{count(self._state):,} values of state)"

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        name = jax.tree_util.GetAttrKey
        return ((name("params"), self._params), (name("state"), self._state)), self._static

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self._params, self._state), self._static

    @classmethod
    def tree_unflatten(cls, static: Any, children: PyTree) -> "Model":
        model = object.__new__(cls)
        model._forward, model._patterns = static if isinstance(static, _PartlyFrozen) else (static, ())
        model._params, model._state = children
        return model


def _check_parts(apply: object, params: Params, state: State) -> None:
    if not callable(apply):
        raise UsageError(f"A Model takes a function and then its parameters, not {type(apply).__name__}.")
    for path, leaf in jax.tree.leaves_with_path({"params": params, "state": state}):
        if not (hasattr(leaf, "dtype") or isinstance(leaf, int | float | complex)):
            raise UsageError(
                f"A Model holds only arrays, but {jax.tree_util.keystr(path)} is a {type(leaf).__name__}. "
                "For a Flax or Equinox module, use Model.from_flax or Model.from_equinox."
            )

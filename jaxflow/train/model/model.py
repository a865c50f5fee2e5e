"""A model: a function, and the arrays that it takes, as one pytree."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jaxflow.core.arguments import integer
from jaxflow.core.errors import UsageError
from jaxflow.core.files import PathLike
from jaxflow.core.keys import Seed
from jaxflow.core.paths import Paths, StorageOptions, locate
from jaxflow.train.aliases import Applied, Array, Batch, Data, Module, Outputs, Params, PyTree, State
from jaxflow.train.axes import on_either_axes
from jaxflow.train.hooks import Callback
from jaxflow.train.model import adapters, weights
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


@jax.tree_util.register_pytree_with_keys_class
class Model:
    """`apply(params, x)`, which takes a batch, with its parameters. An immutable pytree.

    >>> model = jf.Model(lambda params, x: x * params["scale"], {"scale": jnp.float32(2)})
    >>> model(jnp.arange(3)).tolist()
    [0.0, 2.0, 4.0]
    >>> model.replace(params={"scale": jnp.float32(3)}).predict(np.arange(3)).tolist()
    [0.0, 3.0, 6.0]
    """

    __slots__ = ("__weakref__", "_forward", "_params", "_state")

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
        """The library's own object, with this model's weights, in the mode it was given in.

        That is an NNX module, a Linen dict of variables, an Equinox module, or `(module, state)`.
        """
        if not hasattr(self._forward, "unwrap"):
            raise UsageError("Only a model made by from_flax or from_equinox can be unwrapped. Read .params.")
        return self._forward.unwrap(self._params, self._state)

    @property
    def params(self) -> Params:
        """The arrays that an optimiser trains."""
        return self._params

    @property
    def state(self) -> State:
        """The other arrays, such as batch norm's statistics; `None` for a plain function."""
        return self._state

    def replace(self, *, params: Params = _UNCHANGED, state: State = _UNCHANGED) -> "Model":
        """The same function with other parameters or state."""
        params = self._params if params is _UNCHANGED else params
        return self.tree_unflatten(self._forward, (params, self._state if state is _UNCHANGED else state))

    def __call__(self, x: Batch) -> Outputs:
        """The outputs for a batch, in inference mode."""
        return self.apply(x)[0]

    def apply(
        self, x: Batch, *, key: jax.Array | None = None, training: bool = False
    ) -> tuple[Outputs, "Model"]:
        """The outputs for a batch, and the model with its new state.

        Training needs a `key`, unless the model is a plain function. Inference has a fixed one.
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

        result = on_either_axes(forward, (self._params, self._state, key), x)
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
        """A copy of the model with the weights of a safetensors file, each in the dtype and sharding of its own.

        Args:
            path: A path or URL of a file, of a Hugging Face folder or of its index, or a glob of files.
            rename: `rename(name, array)` gets each of the file's tensors, and returns the model's
                `(name, array)`, a dict of several, or None to leave it out.
            strict: With False, arrays that the file lacks keep their values, and tensors that the model lacks
                are ignored. A wrong shape is always an error.
            storage_options: For fsspec, if `path` is a URL.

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

        return f"Model({count(self._params):,} parameters, {count(self._state):,} values of state)"

    def tree_flatten_with_keys(self) -> tuple[Any, Any]:
        name = jax.tree_util.GetAttrKey
        return ((name("params"), self._params), (name("state"), self._state)), self._forward

    def tree_flatten(self) -> tuple[Any, Any]:
        return (self._params, self._state), self._forward

    @classmethod
    def tree_unflatten(cls, forward: Any, children: PyTree) -> "Model":
        model = object.__new__(cls)
        model._forward = forward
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

"""Graphs for tests: written as text, or built by TensorFlow and checked against it."""

import itertools
import warnings

import jax
import numpy as np
import pytest

import jaxflow as jf


@pytest.fixture(scope="session")
def tf():
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return pytest.importorskip("tensorflow")


class Oracle:
    """Builds a graph with TensorFlow, and checks that jaxflow gives what a session does."""

    def __init__(self, tf, folder):
        self.tf, self.paths = tf, (folder / f"{index}.pb" for index in itertools.count())

    def freeze(self, build, examples, *, functional=False, open_shapes=False, constant=False):
        """The path of the graph, the names of its outputs, and a session's outputs for each example."""
        v1 = self.tf.compat.v1
        (v1.enable_control_flow_v2 if functional else v1.disable_control_flow_v2)()
        try:
            with self.tf.Graph().as_default() as graph, v1.Session() as session:
                inputs = [
                    self.tf.constant(x)
                    if constant
                    else v1.placeholder(
                        self.tf.as_dtype(x.dtype), [None] * x.ndim if open_shapes else x.shape, f"x{i}"
                    )
                    for i, x in enumerate(map(np.asarray, examples[0]))
                ]
                outputs = self.tf.nest.flatten(build(*inputs), expand_composites=True)
                names = [self.tf.identity(output, f"y{i}").name for i, output in enumerate(outputs)]
                feeds = [{} if constant else dict(zip(inputs, example, strict=True)) for example in examples]
                expected = [session.run(names, feed) for feed in feeds]
        finally:
            v1.enable_control_flow_v2()
        path = next(self.paths)
        path.write_bytes(graph.as_graph_def().SerializeToString())
        return path, names, expected

    def check(self, build, *examples, tolerance=1e-4, **options):
        path, names, expected = self.freeze(build, examples, **options)
        graph = jf.load_graphdef(path)
        for example, wanted in zip(examples, expected, strict=True):
            feeds = {} if options.get("constant") else {f"x{i}": x for i, x in enumerate(example)}
            for name, actual, value in zip(names, graph.run(feeds, names), wanted, strict=True):
                self.same(actual, value, name, tolerance)
        return graph

    @staticmethod
    def same(actual, expected, name="", tolerance=1e-4):
        if isinstance(expected, bytes) or expected.dtype == object:
            assert np.array(actual, object).tolist() == np.array(expected, object).tolist(), name
            return
        assert (actual.shape, actual.dtype) == (
            expected.shape,
            jax.dtypes.canonicalize_dtype(expected.dtype),
        ), name
        np.testing.assert_allclose(
            np.asarray(actual, float), expected.astype(float), rtol=tolerance, atol=tolerance, err_msg=name
        )


@pytest.fixture
def oracle(tf, tmp_path):
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", module="tensorflow|keras|gast")
        yield Oracle(tf, tmp_path)

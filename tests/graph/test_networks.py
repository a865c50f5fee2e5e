"""Whole graphs and control flow, against a TensorFlow session."""

import functools

import jax
import numpy as np
import pytest

import jaxflow as jf
from bench import graphs

pytestmark = pytest.mark.peer
forms = pytest.mark.parametrize("functional", [False, True], ids=["Switch and Merge", "functions"])


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


@pytest.mark.parametrize("name", graphs.SIDES)
def test_classifiers(oracle, tmp_path, name):
    graphs.freeze(name, tmp_path, scale=1)
    path, x = tmp_path / "graph.pb", normal(2, graphs.SIDES[name], graphs.SIDES[name], 3)
    expected = graphs.open_session(path).run("Identity:0", {"images:0": x})
    graph = jf.load_graphdef(path)
    error = np.abs(graph(x) - expected).max()
    assert error < 1e-3 * expected.std() and error < 0.02 * np.abs(expected[0] - expected[1]).max()
    with np.load(tmp_path / "weights.npz") as weights:
        assert len(graph.params) == sum("moving_variance" not in key for key in weights)


def dynamic_rnn(tf, x, lengths, kernel):
    """The graph that TensorFlow 1's dynamic_rnn builds around an LSTM cell; its own cells needed Keras 2."""

    class Cell:
        output_size, state_size = 4, (4, 4)

        def zero_state(self, batch, dtype):
            return tf.zeros([batch, 4]), tf.zeros([batch, 4])

        def __call__(self, x, state):
            i, j, f, o = tf.split(tf.concat([x, state[1]], 1) @ kernel, 4, 1)
            cell = state[0] * tf.sigmoid(f + 1) + tf.sigmoid(i) * tf.tanh(j)
            h = tf.tanh(cell) * tf.sigmoid(o)
            return h, (cell, h)

    return tf.compat.v1.nn.bidirectional_dynamic_rnn(Cell(), Cell(), x, lengths, dtype=tf.float32)[0]


@forms
def test_bidirectional_lstm_with_ctc_beam_search(tf, oracle, functional):
    def build(x, lengths):
        x = tf.ensure_shape(x, [None, None, 3])
        both = tf.concat(dynamic_rnn(tf, x, lengths, tf.constant(normal(7, 16))), 2)
        logits = tf.transpose(tf.tensordot(both, 4 * normal(8, 6), 1), [1, 0, 2])
        (best, _), scores = tf.compat.v1.nn.ctc_beam_search_decoder(logits, lengths, 10, top_paths=2)
        text = tf.sparse.to_dense(best, -1)
        return logits, text, scores, tf.gather(list("abcde?"), text % 6), tf.gradients(tf.sin(logits), x)

    examples = [(normal(3, 12, 3), np.int32([12, 7, 9])), (normal(1, 5, 3), np.int32([4]))]
    path, names, expected = oracle.freeze(build, examples, functional=functional, open_shapes=True)
    graph = jf.load_graphdef(path)
    for (x, lengths), wanted in zip(examples, expected, strict=True):
        for actual, value in zip(graph.run({"x0": x, "x1": lengths}, names[:4]), wanted, strict=False):
            oracle.same(actual, value)
    loss = lambda x: jax.numpy.sin(graph.run({"x0": x, "x1": examples[0][1]}, names[0])).sum()  # noqa: E731
    oracle.same(jax.jit(jax.grad(loss))(examples[0][0]), expected[0][4], tolerance=1e-3)


def ssd(tf, offsets, logits, most=10):
    """Decoding, then suppression for each image and class, as the Object Detection API exports it."""
    anchors = np.abs(normal(60, 4)) * [0.4, 0.4, 0.1, 0.1] + [0, 0, 0.1, 0.1]
    centres = offsets[..., :2] / 10 * anchors[:, 2:] + anchors[:, :2]
    sides = tf.exp(offsets[..., 2:] / 5) * anchors[:, 2:]

    def fit(x):
        rest = [[0, 0]] * (x.shape.rank - 1)
        count = tf.shape(x)[0]
        return tf.cond(
            count > most, lambda: tf.gather(x, tf.range(most)), lambda: tf.pad(x, [[0, most - count], *rest])
        )

    def one_image(arguments):
        found = []
        for label in range(3):
            kept = tf.reshape(tf.where(arguments[1][:, label] > 0.6), [-1])
            boxes, scores = (
                tf.clip_by_value(tf.gather(arguments[0], kept), 0, 1),
                tf.gather(arguments[1][:, label], kept),
            )
            top, left, bottom, right = tf.split(boxes, 4, 1)
            visible = tf.squeeze((bottom - top) * (right - left), [1]) > 0
            boxes, scores = tf.boolean_mask(boxes, visible), tf.boolean_mask(scores, visible)
            best = tf.image.non_max_suppression(boxes, scores, tf.minimum(6, tf.shape(boxes)[0]), 0.4)
            found.append(
                (tf.gather(boxes, best), tf.gather(scores, best), tf.zeros_like(best, tf.float32) + label)
            )
        columns = [tf.concat(column, 0) for column in zip(*found, strict=True)]
        count = tf.size(columns[1])
        with tf.control_dependencies([tf.debugging.Assert(count >= 0, ["count"])]):
            order = tf.math.top_k(columns[1], count).indices
        return (*(fit(tf.gather(column, order)) for column in columns), tf.minimum(count, most))

    inputs = tf.concat([centres - sides / 2, centres + sides / 2], -1), tf.sigmoid(logits)
    return tf.map_fn(one_image, inputs, fn_output_signature=(tf.float32,) * 3 + (tf.int32,))


@forms
def test_ssd_post_processing(tf, oracle, functional, compilations):
    def example(seed):
        return normal(3, 60, 4, seed=seed), normal(3, 60, 3, seed=seed) - np.float32([0, 2, 9])[:, None, None]

    graph = oracle.check(
        functools.partial(ssd, tf), *map(example, range(3)), functional=functional, open_shapes=True
    )
    compilations.clear()
    feeds = dict(zip(("x0", "x1"), example(3), strict=True))
    counts = graph.run(feeds, ["y0", "y1", "y2", "y3"])[3].tolist()
    assert counts[0] == 10 and 0 < counts[1] < 10 and counts[2] == 0
    assert not compilations


def test_a_graph_fed_with_file_bytes_compiles_once_for_every_image_size(tf, oracle, samples, compilations):
    def build(contents):
        image = tf.image.convert_image_dtype(tf.io.decode_png(contents, 3), tf.float32)
        resized = tf.compat.v1.image.resize_bilinear(image[None], [16, 16])
        return tf.nn.conv2d((resized - 0.5) / 2, normal(3, 3, 3, 2), 2, "SAME")

    files = [
        np.array((samples / "images" / name).read_bytes(), object) for name in ("pil123p.png", "1_trns.png")
    ]
    graph = oracle.check(build, files[:1])
    compilations.clear()
    assert graph(files[1].item()).shape == (1, 8, 8, 2) and not compilations


@forms
def test_a_batch_of_files(tf, oracle, functional):
    def build(files):
        decode = lambda file: tf.image.resize(tf.io.decode_png(file, 1), [3, 3])  # noqa: E731
        return tf.map_fn(decode, files, fn_output_signature=tf.float32)

    files = [tf.io.encode_png(np.arange(n * n, dtype=np.uint8).reshape(n, n, 1)).numpy() for n in (4, 7)]
    oracle.check(build, [np.array(files, object)], functional=functional)


def conditionals(tf, x, n):
    nested = lambda: tf.cond(n > 2, lambda: (x * 2, n), lambda: (x - 1, 7))  # noqa: E731
    return [
        tf.cond(x[0] > 0, nested, lambda: (tf.sqrt(-x), -n)),
        tf.case([(n > 3, lambda: x), (n > 1, lambda: -x)], lambda: x * x),
        tf.switch_case(n - 1, [lambda: x + 1, lambda: x + 2, lambda: x + 3]),
    ]


def loops(tf, x, n):
    inner = lambda y, i: tf.while_loop(lambda j, y: j < i, lambda j, y: (j + 1, y * 0.9), (0, y))[1]  # noqa: E731
    branch = lambda i, y: (i + 1, tf.cond(i % 2 > 0, lambda: y + x, lambda: inner(y, i)))  # noqa: E731
    return [
        tf.while_loop(lambda i, y: i < n, branch, (0, x)),
        tf.cond(n > 2, lambda: inner(x, n), lambda: x),
        tf.while_loop(lambda y: tf.reduce_sum(y * y) < 50, lambda y: [y * 1.5], [x], maximum_iterations=6),
        tf.while_loop(lambda i, y: i < 3, lambda i, y: (i + 1, y + tf.reduce_sum(x[: i + 1])), (0, 0.0)),
        tf.scan(lambda total, row: total * 0.5 + row, x),
        tf.map_fn(lambda row: row * x, x),
    ]


def varying_shapes(tf, x, n):
    growing = tf.TensorArray(tf.float32, 0, dynamic_size=True)
    shapes = tf.TensorShape([]), tf.TensorShape([None])
    return [
        tf.cond(n > 2, lambda: x, lambda: x[:1]) * 2,
        tf.while_loop(lambda i, y: i < n, lambda i, y: (i + 1, tf.concat([y, x], 0)), (0, x), shapes),
        tf.while_loop(lambda i, a: i < n, lambda i, a: (i + 1, a.write(i, x * x[i % 3])), (0, growing))[
            1
        ].stack(),
    ]


def calls(tf, x, n):
    inner = tf.function(lambda x: tf.math.top_k(x * np.float32([1, 2, 3]), 2), autograph=False)
    outer = tf.function(lambda x: (inner(x).indices, tf.unique(tf.round(x)).idx), autograph=False)
    return [outer(x), inner(-x), tf.reduce_sum(x[None] * x[:, None], n % 2), tf.range(n) * 2]


@forms
@pytest.mark.parametrize("build", [conditionals, loops, varying_shapes, calls])
def test_control_flow(tf, oracle, build, functional):
    examples = [
        (np.float32(x), np.int32(n)) for x, n in (([1, 2, 0.5], 4), ([-1, -2, -3], 2), ([3, 0, 1], 1))
    ]
    graph = oracle.check(functools.partial(build, tf), *examples, functional=functional)
    if build in (conditionals, loops):  # These are one compiled program.
        jax.tree.map(
            functools.partial(np.testing.assert_allclose, rtol=1e-5),
            jax.jit(graph)(*examples[0]),
            graph(*examples[0]),
        )


@forms
def test_gradients_through_control_flow(tf, oracle, functional):
    def build(x):
        y = tf.while_loop(lambda y: y < 20, lambda y: [y * x], [x], maximum_iterations=9)
        y = tf.cond(x > 0, lambda: tf.sqrt(x) * tf.nest.flatten(y)[0], lambda: -x)
        return y, tf.gradients(y, x)

    examples = [[np.float32(2)], [np.float32(-1)]]
    path, names, expected = oracle.freeze(build, examples, functional=functional)
    graph = jf.load_graphdef(path, outputs=names[0])
    for (x,), (_, slope) in zip(examples, expected, strict=True):
        oracle.same(jax.grad(graph)(x), slope)


def test_a_keras_lstm_freezes_runs_and_saves(tf, oracle, tmp_path):
    import keras
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    model = keras.Sequential(
        [keras.Input((6, 3)), keras.layers.Bidirectional(keras.layers.LSTM(4)), keras.layers.Dense(2)]
    )
    function = tf.function(lambda x: model(x), autograph=False).get_concrete_function(
        tf.TensorSpec([None, 6, 3])
    )
    for lower in (False, True):
        frozen = convert_variables_to_constants_v2(function, lower_control_flow=lower)
        (tmp_path / "lstm.pb").write_bytes(frozen.graph.as_graph_def().SerializeToString())
        graph = jf.load_graphdef(tmp_path / "lstm.pb")
        jf.save(graph, tmp_path / "lstm.jf")
        for run in (graph, jf.load(tmp_path / "lstm.jf")):
            oracle.same(run(normal(5, 6, 3)), function(normal(5, 6, 3)).numpy())

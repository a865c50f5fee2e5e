"""Graphs written as text, against the mathematics."""

import itertools

import jax
import numpy as np
import pytest
from google.protobuf import text_format
from tensorboard.compat.proto.graph_pb2 import GraphDef

import jaxflow as jf

FIELDS = {"FLOAT": "float_val", "DOUBLE": "double_val", "INT32": "int_val", "INT64": "int64_val"}
FIELDS |= {"STRING": "string_val", "HALF": "half_val", "BOOL": "bool_val"}


def node(name, op, *inputs, **attributes):
    fields = [f'input: "{i}"' for i in inputs] + [
        f'attr {{ key: "{k}" value {{ {v} }} }}' for k, v in attributes.items()
    ]
    return f'node {{ name: "{name}" op: "{op}" {" ".join(fields)} }}\n'


def dims(shape):
    return " ".join(f"dim {{ size: {size} }}" for size in shape)


def const(name, values, shape=(), kind="FLOAT"):
    tensor = f"tensor {{ dtype: DT_{kind} tensor_shape {{ {dims(shape)} }} {FIELDS[kind]}: {list(values)} }}"
    return node(name, "Const", value=tensor, dtype=f"type: DT_{kind}")


def placeholder(name, kind="FLOAT", shape=None):
    stated = {} if shape is None else {"shape": f"shape {{ {dims(shape)} }}"}
    return node(name, "Placeholder", dtype=f"type: DT_{kind}", **stated)


def loop(test, step):
    """A loop on x that goes on while `test` gives true, and in which `step` makes the next value."""
    return [
        placeholder("x"),
        node("enter", "Enter", "x"),
        node("merge", "Merge", "enter", "next"),
        *test,
        node("go", "LoopCond", "test"),
        node("switch", "Switch", "merge", "go"),
        node("now", "Identity", "switch:1"),
        *step,
        node("next", "NextIteration", "step"),
        node("y", "Exit", "switch"),
    ]


@pytest.fixture
def load(tmp_path):
    paths = (tmp_path / f"{index}.pb" for index in itertools.count())

    def load(*nodes, binary=True, **options):
        path, text = next(paths), "".join(nodes)
        path.write_bytes(text_format.Parse(text, GraphDef()).SerializeToString() if binary else text.encode())
        return jf.load_graphdef(path, **options)

    return load


@pytest.fixture
def chain(load):
    return load(
        node("sum", "Add", "parts:0", "parts:1"),
        node("parts", "Split", "axis", "scaled", num_split="i: 2", T="type: DT_FLOAT"),
        node("scaled", "Mul", "x", "w"),
        const("axis", [1], kind="INT32"),
        const("w", [2, 3], [2]),
        placeholder("x", shape=[-1, 2]),
    )


def test_any_tensor_can_be_fed_or_fetched(chain):
    assert chain([[1, 1]]).tolist() == [[5]]
    assert [y.tolist() for y in chain.run({"x:0": [[1, 2]]}, ["parts:1", "w"])] == [[[6]], [2, 3]]
    assert chain.run({"x": [[1, 2]], "parts:1": [[10]]}, "sum").tolist() == [[12]]
    assert chain.run({"scaled": np.float32([[1, 2]])}, "sum").tolist() == [[3]]
    assert chain.run({"x": [[1, 1]], "w": [0, 1]}, "sum").tolist() == [[1]]


def test_summary(chain):
    assert chain.summary().splitlines() == [
        *("inputs:", "  x  Spec((None, 2), float32)", "outputs:", "  sum  Add"),
        *("ops:", "  Add  1", "  Const  2", "  Mul  1", "  Placeholder  1", "  Split  1"),
        "weights: 2 in 1 arrays",
    ]


@pytest.mark.parametrize(
    ("feeds", "fetch", "message"),
    [
        ({"x": [[1, 2]]}, "summ", "Did you mean 'sum'"),
        ({"y": [[1, 2]]}, "sum", "Inputs and outputs: 'x', 'sum'"),
        ({"x": [[1, 2]]}, "parts:2", r"has 2 output\(s\)"),
        ({}, "sum", r"needs a value for: x  Spec\(\(None, 2\), float32\)"),
        ({"x": [[1, 2, 3]]}, "sum", r"shape \(None, 2\)"),
        ({"x": np.int32([[1, 2]])}, "sum", "dtype float32"),
        ({"x": [[1, 2]], "x:0": [[1, 2]]}, "sum", "two names"),
        ({"scaled": [[1.0, 2.0, 3.0]]}, "sum", r"node 'parts' \(Split\) cannot take"),
    ],
)
def test_mistakes_say_what_exists(chain, feeds, fetch, message):
    with pytest.raises(jf.Error, match=message):
        chain.run(feeds, fetch)


def test_text_as_people_save_it(load):
    text = "\ufeff# a comment\n" + placeholder("x") + node("y", "Neg", "x")
    assert load(text.replace("\n", "\r\n"), binary=False)(2.0) == -2


def test_constants(load):
    graph = load(
        const("short", [1, 2], [4]),
        const("none", [], [2], "INT32"),
        const("half", [15360], [1], "HALF"),
        const("words", ["a", "b"], [1, 3], "STRING"),
        const("large", [2**40], kind="INT64"),
    )
    values = graph.run({}, ["short", "none", "half", "words"])
    assert [value.tolist() for value in values] == [[1, 2, 2, 2], [0, 0], [1], [[b"a", b"b", b"b"]]]
    with pytest.raises(jf.DataError, match="jax_enable_x64"):
        graph.run({}, "large")


def test_an_empty_shape_is_unknown_in_old_graphs(load):
    nodes = placeholder("x", shape=[]), node("y", "Neg", "x")
    assert load(*nodes)([1, 2]).tolist() == [-1, -2]
    with pytest.raises(jf.DataError, match=r"shape \(\)"):
        load(*nodes, "versions { producer: 22 }")([1, 2])


@pytest.mark.parametrize("value", [b"a\0", [b"a\0", b"b"], [[[b""], [b"c"]]]])
def test_strings_of_any_rank(load, value):
    result = load(placeholder("x", "STRING"), node("y", "Identity", "x"))(value)
    assert (result if isinstance(value, bytes) else result.tolist()) == value


def test_gradients_in_float64(load):
    tanh = placeholder("x", "DOUBLE"), node("y", "Tanh", "x"), const("one", [1], kind="DOUBLE")
    powers = (
        placeholder("x", "DOUBLE"),
        node("2", "Square", "x"),
        node("4", "Square", "2"),
        node("8", "Square", "4"),
    )
    with jax.enable_x64():
        graph = load(*tanh, node("slope", "TanhGrad", "y", "one"), outputs="y")
        for slope in (jax.grad(graph)(0.7), graph.run({"x": 0.7}, "slope")):
            assert slope.dtype == np.float64 and abs(slope - 0.6347395899824586) < 1e-15
        assert jax.grad(load(*powers, node("y", "Add", "2", "8")))(3.0) == 17502
    with pytest.raises(jf.DataError, match=r"(?s)float64.*jax_enable_x64"):
        load(*tanh)(0.7)


def test_fed_axes_and_limits_are_compiled_for_each_value(load):
    graph = load(
        *(placeholder("x"), placeholder("axis", "INT32"), placeholder("n", "INT32")),
        *(const("0", [0], kind="INT32"), const("1", [1], kind="INT32")),
        *(node("sum", "Sum", "x", "axis"), node("range", "Range", "0", "n", "1")),
    )
    x = np.arange(60, dtype=np.float32).reshape(6, 10)
    for axis, n in ((0, 3), (1, 5), (0, 0)):
        total, numbers = jax.jit(
            lambda x, axis=axis, n=n: graph.run({"x": x, "axis": axis, "n": n}, ["sum", "range"])
        )(x)
        assert (total.tolist(), numbers.tolist()) == (x.sum(axis).tolist(), list(range(n)))
    with pytest.raises(jf.TraceError, match=r"'sum' \(Sum\) needs the values"):
        jax.jit(lambda axis: graph.run({"x": x, "axis": axis}, "sum"))(0)


def test_outputs_of_varying_size(load):
    graph = load(placeholder("x"), node("at", "Where", "x"), node("y", "GatherNd", "x", "at"))
    assert [graph(x).tolist() for x in ([0, 2, 3], [0, 0, 0])] == [[2, 3], []]
    with pytest.raises(jf.TraceError, match="'at'"):
        jax.jit(graph)(np.ones(3))


def test_an_index_out_of_range_is_never_a_neighbour(load):
    graph = load(placeholder("i", "INT32"), const("w", [1, 2, 3], [3]), node("y", "Gather", "w", "i"))
    assert np.isnan(graph([2, 3, -1])).tolist() == [False, True, True]


def test_missing_ops_are_reported_together_and_only_if_needed(load, tmp_path):
    graph = load(
        *(
            placeholder("x"),
            node("a", "Frobnicate", "x"),
            node("b", "Twiddle", "a"),
            node("y", "Neg", "x", "^write"),
        ),
        const("name", [str(tmp_path / "written")], kind="STRING"),
        node("write", "WriteFile", "name", "name"),
        node("both", "PyFunc", "b", "write"),
    )
    assert graph.run({"x": 1.0}, "y") == -1
    with pytest.raises(
        jf.FormatError, match=r"(?s)not supported: Frobnicate.*Twiddle.*never run: PyFunc.*WriteFile"
    ):
        graph.run({"x": 1.0}, "both")
    assert not (tmp_path / "written").exists()
    assert "  Twiddle  1  (not supported)" in graph.summary()


def test_a_branch_that_is_not_taken_may_lack_ops(load):
    graph = load(
        *(placeholder("x"), placeholder("training", "BOOL"), node("switch", "Switch", "x", "training")),
        *(
            node("yes", "Frobnicate", "switch:1"),
            node("no", "Neg", "switch"),
            node("y", "Merge", "yes", "no"),
        ),
    )
    assert graph.run({"x": 2.0, "training": False}, ["y", "y:1", "no"]) == [-2, 1, -2]
    for fetch, message in (("y", "Frobnicate"), ("no", "branch that is not taken")):
        with pytest.raises(jf.Error, match=message):
            graph.run({"x": 2.0, "training": True}, fetch)


def test_a_loop(load):
    graph = load(
        *loop([const("9", [9]), node("test", "Less", "merge", "9")], [node("step", "Add", "now", "now")])
    )
    assert jax.vmap(graph)(np.float32([1, 5, 20])).tolist() == [16, 10, 20]
    with pytest.raises(jf.ArgumentError, match="inside a loop"):
        graph.run({"x": 1.0}, "step")
    with pytest.raises(jf.DataError, match="never ends"):
        load(*loop([const("test", [True], kind="BOOL")], [node("step", "Neg", "now")]))(1.0)


def test_ops_that_tensorflow_cannot_check(load):
    x = np.float32([[[[1, 4, 2]]]])
    floats = {"dtype": "type: DT_FLOAT"}
    graph = load(
        *(placeholder("x"), const("2", [2], [3]), const("n", [4000], [1], "INT32"), const("0", [0], kind="INT32")),
        node(
            "norm", "BatchNormWithGlobalNormalization", "x", "2", "2", "2", "2",
            variance_epsilon="f: 2", scale_after_normalization="b: false",
        ),
        node("top", "TopK", "x", k="i: 2"),
        *(node(op, op, "n", **floats) for op in ("RandomUniform", "RandomStandardNormal", "TruncatedNormal")),
        *(const("3", [3], kind="INT32"), node("die", "RandomUniformInt", "n", "0", "3")),
    )  # fmt: skip
    norm, top, uniform, normal, truncated, die = graph.run(
        {"x": x}, ["norm", "top:1", "RandomUniform", "RandomStandardNormal", "TruncatedNormal", "die"]
    )
    np.testing.assert_allclose(norm, (x - 2) / 2 + 2, rtol=1e-6)
    assert top.ravel().tolist() == [1, 2] and set(die.tolist()) == {0, 1, 2} and abs(truncated).max() <= 2
    np.testing.assert_allclose([uniform.mean(), normal.std(), truncated.std()], [0.5, 1, 0.88], atol=0.04)


def test_what_counts_as_a_weight(load):
    graph = load(
        *(
            placeholder("x"),
            const("epsilon", [0.1]),
            const("gain", [2]),
            node("gain/read", "Identity", "gain"),
        ),
        *(const(name, [1], [3]) for name in ("scale", "offset", "mean", "variance")),
        node("norm", "FusedBatchNorm", "x", "scale", "offset", "mean", "variance"),
        *(const("zoom", [2, 2], [2]), node("size", "Cast", "zoom", DstT="type: DT_INT32")),
    )
    assert sorted(graph.params) == ["gain", "offset", "scale"]


RECURSIVE = """library { function { signature { name: "f" input_arg { name: "a" } output_arg { name: "b" } }
    node_def { name: "again" op: "f" input: "a" } ret { key: "b" value: "again:b:0" } } }"""


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([node("a", "Neg", "y"), node("y", "Neg", "a")], "cycle"),
        ([node("y", "Neg", "gone")], "cut short.*'gone'"),
        ([const("y", [1]), const("y", [2])], "two nodes"),
        ([const("y", [1], [2**20, 2**20])], "limit is 2 GiB"),
        ([const("y", [1, 2, 3], [2])], "do not fit"),
        ([const("n", [2**20], [2], "INT32"), const("1", [1]), node("y", "Fill", "n", "1")], r"2\*\*30"),
        ([const("1", [1]), node("y", "f", "1"), RECURSIVE], "calls itself"),
        ([const("1", [1]), node("y", "PartitionedCall", "1", f='func { name: "g" }')], "no function 'g'"),
        ([node("y", "VariableV2")], "freeze it"),
        ([], "no nodes"),
    ],
)
def test_bad_graphs_are_refused(load, nodes, message):
    with pytest.raises(jf.Error, match=message):
        load(*nodes).run({}, "y")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"\x08\x01\x12\x00", "SavedModel"),
        (b"\x0a\x7f\x0a\x01x\x80", "cut short"),
        (b'node { name: "x"', "cut short"),
        (b"<html></html>", "not a GraphDef"),
        (b"a {" * 5000, "not a GraphDef"),
    ],
    ids=range(5),
)
def test_other_files_are_refused(tmp_path, content, message):
    (tmp_path / "model.pb").write_bytes(content)
    with pytest.raises(jf.FormatError, match=message):
        jf.load_graphdef(tmp_path / "model.pb")


def test_an_oversized_file_is_not_read(tmp_path):
    with open(tmp_path / "model.pb", "wb") as file:
        file.truncate(2**31)
    with pytest.raises(jf.FormatError, match="2 GiB"):
        jf.load_graphdef(tmp_path / "model.pb")


def test_a_long_chain_needs_no_recursion(load):
    links = [node(f"n{i + 1}", "Neg", f"n{i}") for i in range(3001)]
    assert load(const("n0", [1]), *links)() == -1


def test_decoders_need_an_image(load, samples):
    graph = load(placeholder("file", "STRING"), node("pixels", "DecodeJpeg", "file", channels="i: 3"))
    images = samples / "images"
    for name, total in {
        "pil123p.png": 1041128,
        "16_bit_binary_pgm.png": 765000,
        "pal8topdown.bmp": 2899835,
    }.items():
        assert np.asarray(graph((images / name).read_bytes())).sum() == total
    assert graph((images / "orientation_rectangle.jpg").read_bytes()).shape == (1, 2, 3)
    for wrong in ("hopper_gray.jpg", (images / "hopper_gray.jpg").read_bytes()[:900]):
        with pytest.raises(jf.DataError, match="whole JPEG, PNG or BMP"):
            graph(wrong)


@pytest.mark.parametrize(("kind", "x"), [("INT32", np.int32(100_000)), ("FLOAT", np.float32(100_000))])
def test_integers_have_64_bits_or_it_is_said(load, kind, x):
    wide = {"T": "type: DT_INT64"}
    graph = load(
        placeholder("x", kind),
        node("wide", "Cast", "x", SrcT=f"type: DT_{kind}", DstT="type: DT_INT64"),
        const("factor", [100_000], kind="INT64"),
        const("seven", [7], kind="INT64"),
        node("product", "Mul", "wide", "factor", **wide),
        node("y", "FloorDiv", "product", "seven", **wide),
    )
    assert int(graph(x)) == 100_000 * 100_000 // 7
    assert int(graph.run({"wide": 100_000}, ["y"])[0]) == 100_000 * 100_000 // 7
    with pytest.raises(jf.DataError, match="jax_enable_x64"):
        graph.run({"x": x}, ["product"])
    with pytest.warns(jf.io.DataWarning, match="jax_enable_x64"):
        assert int(jax.jit(lambda x: graph(x))(x // 100)) == 1000 * 100_000 // 7

"""Each op over its attributes, against TensorFlow: compiled by JAX, and again in NumPy on the host."""

import io
import itertools

import numpy as np
import pytest

import jaxflow as jf
from jaxflow.graph.graphdef.ops import OPS, arithmetic

pytestmark = pytest.mark.peer
BOTH = (False, True)
CASES = {}


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype(np.float32)


def integers(*shape, low=-9, high=10, seed=0):
    return np.random.default_rng([seed, *shape]).integers(low, high, shape).astype(np.int32)


def case(*inputs):
    """Register `build(tf, raw_ops, *placeholders)` with the inputs to feed it."""
    return lambda build: CASES.setdefault(build.__name__, (build, inputs))


def each(**choices):
    return [dict(zip(choices, values, strict=True)) for values in itertools.product(*choices.values())]


@case(np.array([-2.5, -1, -0.5, 0, 0.3, 0.5, 1.5, 7, np.inf, np.nan], np.float32), integers(6))
def unary(tf, raw, x, n):
    names = {*arithmetic._SAME_UNARY, "Rsqrt", "Sigmoid", "Erf", "Erfc"} - {"Invert", "LogicalNot"}
    finite = x[:8]
    return [
        [getattr(raw, name)(x=x) for name in sorted(names)],
        [
            getattr(raw, name)(features=finite)
            for name in ("Relu", "Relu6", "Elu", "Selu", "Softplus", "Softsign")
        ],
        [getattr(raw, name)(x=n) for name in ("Abs", "Neg", "Sign", "Square", "Invert", "PopulationCount")],
        [raw.LeakyRelu(features=finite), raw.LeakyRelu(features=finite, alpha=1.5), raw.Lgamma(x=x[4:8])],
        [raw.LogicalNot(x=n > 0), raw.Softmax(logits=finite), raw.LogSoftmax(logits=finite), tf.nn.relu6(n)],
        [tf.cast(finite, dtype) for dtype in (tf.int32, tf.int64, tf.bool, tf.float16, tf.bfloat16)],
        [tf.cast(n, tf.uint8), tf.cast(n > 0, tf.float32), raw.L2Loss(t=finite)],
    ]


@case(normal(3, 1, 4), normal(2, 4), integers(3, 4), np.array([3, -2, 5, -7], np.int32))
def binary(tf, raw, x, y, m, n):
    only_integers, logical = ["BitwiseAnd", "BitwiseOr", "BitwiseXor"], ["LogicalAnd", "LogicalOr"]
    shared = sorted(
        {*arithmetic._SAME_BINARY, "Div", "TruncateDiv", "SquaredDifference"} - {*only_integers, *logical}
    )
    gaps = tf.nn.relu(y)
    return [
        [getattr(raw, name)(x=x, y=y) for name in shared],
        [
            getattr(raw, name)(x=m, y=n)
            for name in shared + only_integers
            if name not in ("Atan2", "Pow", "RealDiv")
        ],
        [getattr(raw, name)(x=m > 0, y=n > 0) for name in logical],
        [raw.LeftShift(x=m, y=tf.abs(n)), raw.RightShift(x=m, y=n * 9), raw.Pow(x=m, y=tf.abs(n))],
        [
            raw.DivNoNan(x=x, y=gaps),
            raw.MulNoNan(x=x / 0, y=gaps),
            raw.Xdivy(x=gaps, y=gaps),
            raw.Xlogy(x=gaps, y=gaps),
        ],
        [raw.AddN(inputs=[y, y, gaps]), raw.ClipByValue(t=x, clip_value_min=-0.5, clip_value_max=0.2)],
        [raw.Select(condition=m[:, 0] > 0, x=m, y=-m), raw.SelectV2(condition=n > 0, t=x, e=y)],
    ]


@case(normal(2, 3, 4), integers(2, 3, 4))
def reductions(tf, raw, x, n):
    options = each(axis=[[], 1, [-1, 0]], keep_dims=BOTH)
    names = ("Sum", "Prod", "Max", "Min", "Mean")
    return [
        [
            getattr(raw, name)(input=x, **o)
            for name in (*names, "EuclideanNorm")
            for o in options
            if o["axis"] != [] or name in names
        ],
        [getattr(raw, name)(input=value, axis=1) for name in names for value in (n, x[:, :0])],
        [getattr(raw, name)(input=n > -5, **o) for name in ("All", "Any") for o in options],
        [
            op(input=n, **o)
            for op in (raw.ArgMax, raw.ArgMin)
            for o in each(dimension=[0, -1], output_type=[tf.int32, tf.int64])
        ],
        [
            op(x=x, **o)
            for op in (raw.Cumsum, raw.Cumprod)
            for o in each(axis=[1, -1], exclusive=BOTH, reverse=BOTH)
        ],
    ]


@case(normal(3, 3), normal(2, 1, 3, 3), normal(4, 3, 3))
def products(tf, raw, x, y, z):
    return [
        [raw.MatMul(a=x, b=x + 1, **o) for o in each(transpose_a=BOTH, transpose_b=BOTH)],
        [raw.BatchMatMulV2(x=y, y=z, **o) for o in each(adj_x=BOTH, adj_y=BOTH)],
        [raw.BatchMatMul(x=z, y=z), raw.BatchMatMulV3(x=y, y=z, Tout=tf.float32)],
        raw.Einsum(inputs=[y, z], equation="...ij,bjk->...bk"),
    ]


@case(normal(2, 1, 4, 6), integers(2, 3, low=-1, high=5))
def arrays(tf, raw, x, n):
    widths = [[0, 0], [0, 0], [1, 2], [3, 0]]
    return [
        [
            raw.Shape(input=x),
            raw.ShapeN(input=[x, x[0]], out_type=tf.int64),
            raw.Size(input=x),
            raw.Rank(input=x),
        ],
        [
            raw.ZerosLike(x=x),
            raw.OnesLike(x=n),
            raw.Fill(dims=[2, 1], value=n[0, 0]),
            tf.broadcast_to(x, [2, 3, 4, 6]),
        ],
        [
            tf.range(7),
            tf.range(9, -3, -4),
            tf.range(0.5, 2.0, 0.4),
            tf.range(0),
            raw.LinSpace(start=x[0, 0, 0, 0], stop=2.0, num=4),
        ],
        [tf.one_hot(n, 4, 5.0, -1.0, axis) for axis in (-1, 0, 1)],
        [
            tf.tile(n, [2, 3]),
            tf.reshape(x, [-1, 8]),
            tf.expand_dims(n, -1),
            tf.squeeze(x[:1]),
            tf.squeeze(x[:1], [-3]),
        ],
        [tf.transpose(x, [3, 0, 2, 1]), tf.reverse(x, [0, -1]), tf.roll(x, [1, -2], [2, 3])],
        raw.InvertPermutation(x=tf.argsort(x[0, 0, 0])),
        [[tf.stack([n, -n], axis), tf.unstack(n, axis=axis), tf.concat([n, -n], axis)] for axis in (0, -1)],
        [raw.Concat(concat_dim=1, values=[n, n]), tf.split(x, 3, -1), tf.split(x, [1, -1, 2], 3)],
        [
            tf.pad(x, widths),
            tf.pad(x, widths, constant_values=3),
            tf.pad(x, widths, "REFLECT"),
            tf.pad(x, widths, "SYMMETRIC"),
        ],
        [
            tf.nn.depth_to_space(tf.reshape(x, [1, 2, 3, 8]), 2),
            tf.nn.space_to_depth(tf.reshape(x, [1, 4, 6, 2]), 2),
        ],
        tf.space_to_batch_nd(x[:, 0], [3], [[1, 1]]),
        tf.space_to_batch_nd(x[:, 0, ..., None], [2, 3], [[0, 2], [3, 0]]),
        tf.batch_to_space(tf.reshape(x, [12, 2, 2, 1]), [2, 3], [[1, 0], [0, 2]]),
        [tf.linalg.band_part(x, 1, -1), tf.linalg.band_part(x, -1, 0), raw.BroadcastArgs(s0=[2, 1], s1=[3])],
        [
            tf.identity(x),
            tf.identity_n([x, n]),
            tf.stop_gradient(x),
            raw.PreventGradient(input=x),
            raw.Snapshot(input=n),
        ],
        [
            tf.debugging.check_numerics(x, ""),
            tf.ensure_shape(n, [2, 3]),
            raw.Print(input=n, data=[n], first_n=0),
        ],
        tf.compat.v1.placeholder_with_default(n, None),
    ]


@case(normal(3, 4, 5), integers(3, 2, low=0, high=3))
def indexing(tf, raw, x, n):
    i, flat = n[0, 0], tf.reshape(n, [-1])
    return [
        [
            x[1],
            x[-1, ::-2],
            x[..., None, 1:-1],
            x[:, 3:0:-1, 2],
            x[None, 1:99, ..., -9:],
            x[2:1],
            x[:, i],
            x[i : i + 2],
        ],
        [tf.slice(x, [1, 0, 2], [-1, 2, 3]), tf.slice(x, [i, 0, 1], [1, 4, 2])],
        [tf.gather(x, n, axis=axis) for axis in (0, 1, -1)],
        [
            tf.gather(x, i),
            raw.Gather(params=x, indices=n),
            tf.gather(x, n[:0, 0]),
            tf.gather(x[:0], n[:0, 0]),
        ],
        [raw.GatherV2(params=x, indices=n, axis=axis, batch_dims=1) for axis in (1, 2)],
        [tf.gather_nd(x, n), tf.gather_nd(x, n[..., None]), tf.gather_nd(x, n[:, :0])],
        [tf.scatter_nd(n, x[:, 0], [3, 3, 5]), tf.tensor_scatter_nd_add(x, n, x[:, 0])],
        tf.tensor_scatter_nd_update(x, [[2], [0]], x[:2]),
        raw.SparseToDense(
            sparse_indices=[[0, 1], [1, 2]], output_shape=[2, 3], sparse_values=n[0], default_value=-1
        ),
        raw.SparseToDense(sparse_indices=i, output_shape=[4], sparse_values=1.0, default_value=0.0),
        tf.math.unsorted_segment_sum(x, n[:, 0] - 1, 4),
        [tf.where(x > 1), tf.boolean_mask(x, n[:, 0] > 0), tf.unique(flat), raw.ListDiff(x=flat, y=[1])],
        [tf.dynamic_partition(x, n[:, 0], 3), tf.dynamic_stitch([[2, 0], 1], [x[:2], x[2]])],
    ]


def convolutions(tf, raw, x, w, layout="NHWC"):
    def order(values, one=1):
        return [one, *values, one] if layout == "NHWC" else [one, one, *values]

    explicit = list(itertools.chain(*order([(1, 2), (0, 3)], (0, 0))))
    results = []
    for padding, (strides, dilations) in itertools.product(
        ("SAME", "VALID", "EXPLICIT"), (([1, 1], [1, 1]), ([2, 2], [1, 1]), ([1, 1], [2, 2]))
    ):
        options = {"strides": order(strides), "padding": padding, "data_format": layout}
        options["explicit_paddings"] = explicit if padding == "EXPLICIT" else []
        results.append(raw.Conv2D(input=x, filter=w, dilations=order(dilations), **options))
        if dilations == [1, 1]:  # TensorFlow's CPU kernels do not dilate these.
            results += [raw.DepthwiseConv2dNative(input=x, filter=f, **options) for f in (w, w[..., :1])]
            results.append(raw.MaxPool(input=x, ksize=order([3, 4]), **options))
            if options.pop("explicit_paddings") == []:
                results.append(raw.AvgPool(value=x, ksize=order([3, 4]), **options))
    statistics = {
        "scale": w[0, 0, :, 0],
        "offset": w[0, 0, :, 1],
        "mean": w[0, 1, :, 0],
        "variance": w[1, 0, :, 0] ** 2,
    }
    return [
        *results,
        raw.BiasAdd(value=x, bias=w[0, 0, :, 0], data_format=layout),
        raw.SpaceToDepth(
            input=x[:, :6, :6] if layout == "NHWC" else x[:, :, :6, :6], block_size=2, data_format=layout
        ),
        raw.DepthToSpace(input=x, block_size=2, data_format=layout),
        *(raw.FusedBatchNormV3(x=x, **statistics, is_training=t, data_format=layout)[0] for t in BOTH),
    ]


@case(normal(2, 7, 8, 4), normal(3, 2, 4, 6))
def network(tf, raw, x, w):
    volume, vector = tf.reshape(x, [1, 4, 7, 4, 4]), w[0, 0, :, 0]
    statistics = {"scale": vector, "offset": vector + 1, "mean": vector - 1, "variance": vector**2}
    three = each(strides=[[1, 2, 1, 2, 1]], padding=["SAME", "VALID"])
    return [
        convolutions(tf, raw, x, w),
        [
            tf.nn.conv2d(x, w[:, :, :2], [2, 3], "SAME"),
            tf.nn.depthwise_conv2d(x, w, [1] * 4, "SAME", dilations=[2, 2]),
        ],
        tf.nn.depthwise_conv2d(x, tf.tile(w, [3, 4, 1, 1]), [1] * 4, "SAME"),
        [raw.Conv3D(input=volume, filter=tf.stack([w, -w]), **o) for o in three],
        [
            op(input=volume, ksize=[1, 2, 3, 2, 1], **o)
            for op in (raw.MaxPool3D, raw.AvgPool3D)
            for o in three
        ],
        raw.MaxPoolV2(input=x, ksize=[1, 2, 3, 1], strides=[1, 3, 2, 1], padding="SAME"),
        raw.MaxPool(input=x, ksize=[1, 1, 1, 2], strides=[1, 1, 1, 2], padding="VALID"),
        [
            raw.LRN(input=x),
            raw.LRN(input=x, depth_radius=1, bias=2, alpha=0.1, beta=0.75),
            raw.BiasAddV1(value=x, bias=vector),
        ],
        [
            op(x=x, **statistics, **o)[:3]
            for op in (raw.FusedBatchNorm, raw.FusedBatchNormV2, raw.FusedBatchNormV3)
            for o in each(is_training=BOTH, epsilon=[0.01], exponential_avg_factor=[1.0, 0.3])
        ],
    ]


@case(normal(2, 5, 7, 3), np.array([[0.1, 0.2, 0.8, 0.9], [0.9, -0.2, 0.3, 1.1], [0, 0, 1, 1]], np.float32))
def resizing(tf, raw, x, boxes):
    rules = [{}, {"align_corners": True}, {"half_pixel_centers": True}]
    sizes = [[8, 4], [1, 14], [3, 21]]
    ops = (raw.ResizeBilinear, raw.ResizeNearestNeighbor, raw.ResizeBicubic)
    return [
        [op(images=x, size=size, **rule) for op in ops for size in sizes for rule in rules],
        [raw.ResizeArea(images=x, size=size, **rule) for size in sizes for rule in rules[:2]],
        [op(images=tf.cast(tf.abs(x) * 50, tf.uint8), size=[3, 9]) for op in ops[:2]],
        [
            raw.CropAndResize(image=x, boxes=boxes, box_ind=[1, 0, 1], extrapolation_value=-3, **o)
            for o in each(crop_size=[[3, 4], [1, 2]], method=["bilinear", "nearest"])
        ],
    ]


@case(normal(2, 6, 7, 4), normal(3, 2, 4, 2))
def gradients(tf, raw, x, w):
    nn, volume = tf.nn, tf.reshape(x, [1, 2, 6, 7, 4])
    functions = [tf.tanh, tf.sigmoid, nn.relu, nn.leaky_relu, nn.elu, nn.selu, nn.softsign]
    outputs = [
        *(fn(x) for fn in functions),
        *(fn(x * x + 1) for fn in (tf.sqrt, tf.math.rsqrt, tf.math.reciprocal, nn.relu6)),
        *(nn.conv2d(x, w, stride, padding) for stride in (1, 2) for padding in ("SAME", "VALID")),
        nn.conv3d(volume, w[None], [1, 1, 2, 2, 1], "SAME"),
        nn.depthwise_conv2d(x, w, [1, 2, 2, 1], "SAME"),
        *(pool(x, 3, 2, "SAME") for pool in (nn.max_pool2d, nn.avg_pool2d)),
        nn.bias_add(x, w[0, 0, :, 0]),
        tf.concat([x[:, ::2, 1], x[:, :1, 0]], 1),
    ]
    return [
        [g for y in outputs for g in tf.gradients(tf.sin(y), [x, w]) if g is not None],
        [
            raw.SoftplusGrad(gradients=x, features=x),
            raw.EluGrad(gradients=x * x, outputs=x),
            raw.SeluGrad(gradients=x * x, outputs=x),
            raw.InvGrad(y=x, dy=x),
            raw.ConcatOffset(concat_dim=1, shape=[[2, 3], [2, 4]]),
        ],
        [
            raw.BroadcastGradientArgs(s0=a, s1=b)
            for a, b in (([2, 1, 3], [4, 1]), ([1, 2], [1, 2]), ([1, 2], [2]))
        ],
        raw.Conv2DBackpropInput(
            input_sizes=[12, 14],
            filter=tf.transpose(w, [0, 1, 3, 2]),
            out_backprop=x,
            strides=[1, 2, 2, 1],
            padding="SAME",
        ),
    ]


@case(normal(5, 2, 3), normal(7, 16), np.array([5, 3], np.int32))
def recurrent(tf, raw, x, w, lengths):
    h, peep = w[:2, :4], {"wci": w[0, :4], "wcf": w[1, :4], "wco": w[2, :4]}
    cell = {"cs_prev": 3 * h, "h_prev": -h, "w": w, "b": w[3], **peep}
    steps = tf.cast(lengths[1], tf.int64)
    return [
        [
            raw.LSTMBlockCell(x=x[0], **cell, **o)
            for o in each(use_peephole=BOTH, cell_clip=[3, -1], forget_bias=[0.5])
        ],
        [
            [gate[:3] for gate in op(seq_len_max=steps, x=x, **cell, use_peephole=True)]
            for op in (raw.BlockLSTM, raw.BlockLSTMV2)
        ],
        raw.BlockLSTM(seq_len_max=steps, x=x, **cell).h,
        raw.GRUBlockCell(x=x[0], h_prev=h, w_ru=w[:, :8], w_c=w[:, 8:12], b_ru=w[0, :8], b_c=w[1, :4]),
        [
            tf.reverse_sequence(x, lengths, 0, 1),
            tf.reverse_sequence(tf.transpose(x, [1, 2, 0]), lengths, 2, 0),
        ],
    ]


@case(2 * normal(20, 6, 5), np.array([20, 11, 0, 3, 20, 17], np.int32))
def ctc(tf, raw, x, lengths):
    searches = [(1, 1), (3, 2), (8, 3), (100, 2)]
    return [
        [
            raw.CTCGreedyDecoder(inputs=x, sequence_length=lengths, **o)
            for o in each(merge_repeated=BOTH, blank_index=[-1, 0])
        ],
        [
            raw.CTCBeamSearchDecoder(
                inputs=x,
                sequence_length=tf.maximum(lengths, paths - 1),
                beam_width=width,
                top_paths=paths,
                merge_repeated=merge,
            )
            for width, paths in searches
            for merge in BOTH
        ],
    ]


@case(np.abs(normal(2, 40, 3, 4)) / 2, np.abs(normal(2, 40, 3)), integers(3, 9, low=0, high=4))
def detection(tf, raw, boxes, scores, ties):
    one = {"boxes": boxes[0, :, 0], "scores": scores[0, :, 0]}
    limits = each(max_output_size=[5, 50], iou_threshold=[0.1, 0.6])
    floored = [{**o, "score_threshold": 0.4} for o in limits]
    return [
        [tf.math.top_k(ties, k) for k in (1, 4, 9)],
        [op(**one, **o) for op in (raw.NonMaxSuppression, raw.NonMaxSuppressionV2) for o in limits],
        [raw.NonMaxSuppressionV3(**one, **o) for o in floored],
        raw.NonMaxSuppressionV3(**one, **limits[0], score_threshold=99.0),
        [raw.NonMaxSuppressionV4(**one, **o, pad_to_max_output_size=pad) for o in floored for pad in BOTH],
        [raw.NonMaxSuppressionV5(**one, **o, soft_nms_sigma=sigma) for o in floored for sigma in (0.0, 0.5)],
        [
            raw.CombinedNonMaxSuppression(
                boxes=b,
                scores=scores,
                max_output_size_per_class=4,
                iou_threshold=0.3,
                score_threshold=0.8,
                **o,
            )
            for b in (boxes, boxes[:, :, :1])
            for o in each(max_total_size=[5, 20], pad_per_class=BOTH, clip_boxes=BOTH)
        ],
    ]


@case(normal(4, 3), np.array([2, 0, 3, 1], np.int32))
def lists(tf, raw, x, order):
    floats, shape = {"element_dtype": tf.float32}, {"element_shape": [3]}
    whole = raw.TensorListFromTensor(tensor=x, **shape)
    sparse = raw.TensorListReserve(num_elements=4, element_shape=-1, **floats)
    empty = raw.EmptyTensorList(max_num_elements=-1, **shape, **floats)
    rest, last = raw.TensorListPopBack(input_handle=whole, **shape, **floats)
    made = [
        raw.TensorListSetItem(input_handle=sparse, index=order[0], item=x[0]),
        raw.TensorListPushBack(input_handle=empty, tensor=last),
        raw.TensorListResize(input_handle=rest, size=5),
        raw.TensorListScatter(tensor=x, indices=order, **shape),
        raw.TensorListScatterV2(tensor=x, indices=order, num_elements=6, **shape),
        raw.TensorListScatterIntoExistingList(input_handle=whole, tensor=x[:2], indices=order[:2]),
        empty,
    ]
    array = tf.TensorArray(tf.float32, 4, clear_after_read=False).scatter(order, x)
    growing = tf.TensorArray(tf.float32, 0, dynamic_size=True, infer_shape=False).write(0, x).write(1, x[:1])
    return [
        [
            [raw.TensorListStack(input_handle=h, **shape, **floats), raw.TensorListLength(input_handle=h)]
            for h in made
        ],
        raw.TensorListElementShape(input_handle=whole, shape_type=tf.int32),
        raw.TensorListGetItem(input_handle=whole, index=order[0], **shape, **floats),
        raw.TensorListGather(input_handle=whole, indices=order, **shape, **floats),
        raw.TensorListConcatV2(input_handle=whole, leading_dims=tf.zeros([0], tf.int64), **shape, **floats),
        [array.read(order[1]), array.gather(order[:2]), array.stack(), growing.size(), growing.concat()],
    ]


@case(np.array([[b"abcd\0\0\0\0", b"YWJj_-8A"]], object))
def strings(tf, raw, x):
    return [
        [tf.strings.substr(x, 1, 2), tf.strings.substr(x, [[-3, 0]], [[9, 1]]), tf.strings.length(x)],
        [tf.strings.join([x, "é"], "-"), tf.io.decode_base64(x[0, 1]), tf.equal(x, "YWJj_-8A"), x + "!"],
        [tf.io.decode_raw(x, tf.int16, little) for little in BOTH],
        [
            tf.transpose(x),
            tf.gather(["no", "yes"], [1, 1, 0]),
            tf.concat([x, x], 0),
            tf.shape(x),
            tf.zeros_like(x),
        ],
    ]


@pytest.mark.parametrize("on_host", BOTH)
@pytest.mark.parametrize("name", CASES)
def test_ops(tf, oracle, name, on_host):
    build, inputs = CASES[name]

    def graph(*xs):
        # Where cannot be compiled, so whatever follows it runs in NumPy if it can.
        gate = tf.size(tf.where(tf.equal(xs[0], xs[0]))) * 0 if on_host else None
        return build(tf, tf.raw_ops, *(x if gate is None else tf.gather(x[None], gate) for x in xs))

    oracle.check(graph, inputs)


def test_channels_first(tf, oracle):
    """TensorFlow's CPU kernels refuse NCHW, so the oracle is the same graph in NHWC."""
    x, w = CASES["network"][1]
    (expected,) = oracle.freeze(lambda x, w: convolutions(tf, tf.raw_ops, x, w), [(x, w)])[2]
    with tf.Graph().as_default() as graph:
        names = [
            y.name
            for y in convolutions(
                tf, tf.raw_ops, tf.constant(x.transpose(0, 3, 1, 2)), tf.constant(w), "NCHW"
            )
        ]
    path = next(oracle.paths)
    path.write_bytes(graph.as_graph_def().SerializeToString())
    for name, actual, wanted in zip(names, jf.load_graphdef(path).run({}, names), expected, strict=True):
        oracle.same(actual, wanted.transpose(0, 3, 1, 2), name)


def test_every_op_has_a_case(tf):
    seen = set()
    tf.compat.v1.disable_control_flow_v2()
    try:
        for build, inputs in CASES.values():
            with tf.Graph().as_default() as graph:
                build(
                    tf, tf.raw_ops, *(tf.compat.v1.placeholder(tf.as_dtype(x.dtype), x.shape) for x in inputs)
                )
            seen |= {op.type for op in graph.get_operations()}
    finally:
        tf.compat.v1.enable_control_flow_v2()
    elsewhere = {"Switch", "LoopCond", "DecodeJpeg", "DecodePng", "DecodeBmp", "DecodeImage"}
    # TensorFlow 2 cannot run the first two, and its random draws are its own: see test_graphdef.py.
    no_oracle = {"TopK", "BatchNormWithGlobalNormalization", "TruncatedNormal"} | {
        op for op in OPS if "Random" in op
    }
    assert set(OPS) - seen - elsewhere - no_oracle == set()


def encoded(mode, kind):
    from PIL import Image

    rows, columns = np.mgrid[:21, :34]
    pixels = np.stack([rows * 9, columns * 6, rows * 4 + columns * 3, 255 - rows * 5], -1).astype(np.uint8)
    image = Image.fromarray(pixels)
    if mode == "I;16":
        image = Image.fromarray((rows * 3000 + columns).astype(np.uint16))
    elif mode != "RGBA":
        image = image.convert(mode) if mode == "LA" else image.convert("RGB").convert(mode)
    image.save(file := io.BytesIO(), kind)
    return np.array(file.getvalue(), object)


@pytest.mark.parametrize(
    ("mode", "kind", "options"),
    [
        *(
            (mode, "JPEG", each(channels=[0, 1, 3], ratio=[1, 2, 8], dct_method=["INTEGER_ACCURATE"]))
            for mode in ("L", "RGB")
        ),
        *((mode, "PNG", each(channels=[0, 3, 4])) for mode in ("L", "P", "RGB", "RGBA", "LA", "I;16")),
        *((mode, "PNG", each(channels=[1, 3], dtype=["uint16"])) for mode in ("L", "I;16")),
        ("RGB", "BMP", each(channels=[0, 3])),
    ],
)
def test_decoding(tf, oracle, mode, kind, options):
    decode = getattr(tf.raw_ops, f"Decode{kind.title()}")

    def build(x):
        return [decode(contents=x, **o) for o in options], tf.io.decode_image(x, 3)[..., :0]

    oracle.check(build, [encoded(mode, kind)], tolerance=0)

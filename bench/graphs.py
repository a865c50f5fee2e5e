"""Frozen InceptionV3, MobileNetV2 and ResNet50: jaxflow beside TensorFlow and beside JAX written by hand.

    python bench/graphs.py [--json FILE]

Keras builds each network with random weights, and TensorFlow freezes it. Every measurement is a fresh
process, the contenders take turns, and each one's logits must match TensorFlow's. Needs the `oracles` extra.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from importlib.metadata import version
from pathlib import Path

import numpy as np

SIDES = {"InceptionV3": 299, "MobileNetV2": 224, "ResNet50": 224}
MOST_SLOWDOWN = 1.1


def freeze(name, folder):
    """Write `name`.pb, whose input is `images` and whose output is `Identity`, and its weights."""
    os.environ["KERAS_BACKEND"] = "tensorflow"
    import keras
    import tensorflow as tf
    from tensorflow.python.framework.convert_to_constants import convert_variables_to_constants_v2

    keras.backend.clear_session()  # so that unnamed layers are numbered from 0
    model = getattr(keras.applications, name)(weights=None, classifier_activation=None)
    rng, weights = np.random.default_rng(0), {}
    for layer in model.layers:
        for variable in layer.weights:
            shape = tuple(variable.shape)
            # Keras's own initial weights shrink the signal to nothing, and then any result would match.
            if len(shape) > 1:
                fan_in = np.prod(shape[: -2 if isinstance(layer, keras.layers.DepthwiseConv2D) else -1])
                value = rng.standard_normal(shape, np.float32) * np.sqrt(1.5 / fan_in)
            else:
                value = rng.uniform(-0.1, 0.1, shape) + (variable.name in ("gamma", "moving_variance"))
            weights[f"{layer.name}/{variable.name}"] = value = value.astype(np.float32)
            variable.assign(value)
    spec = tf.TensorSpec([None, SIDES[name], SIDES[name], 3], name="images")
    function = tf.function(lambda images: model(images), autograph=False).get_concrete_function(spec)
    graph = convert_variables_to_constants_v2(function).graph.as_graph_def()
    Path(folder, f"{name}.pb").write_bytes(graph.SerializeToString())
    np.savez(Path(folder, f"{name}.npz"), **weights)


def images_for(name, batch):
    return np.random.default_rng(1).uniform(-1, 1, (batch, SIDES[name], SIDES[name], 3)).astype(np.float32)


# Each contender imports its libraries, and returns a function that loads a network.


def tensorflow_session():
    import tensorflow as tf

    def load(path):
        with tf.Graph().as_default() as graph:
            tf.import_graph_def(tf.compat.v1.GraphDef.FromString(path.read_bytes()), name="")
        session = tf.compat.v1.Session(graph=graph)
        return lambda x: session.run("Identity:0", {"images:0": x})

    return load


def jaxflow_graph():
    from jaxflow import load_graphdef

    def load(path):
        graph = load_graphdef(path)
        return lambda x: np.asarray(graph.run({"images": x}, "Identity"))

    return load


def direct_jax():
    import jax
    from graph_networks import NETWORKS

    def load(path):
        weights = jax.device_put(dict(np.load(path.with_suffix(".npz"))))
        network = jax.jit(NETWORKS[path.stem])
        return lambda x: np.asarray(network(weights, x))

    return load


CONTENDERS = {"TensorFlow": tensorflow_session, "JAX by hand": direct_jax, "jaxflow": jaxflow_graph}


def measure(contender, path, batch, seconds):
    x = images_for(path.stem, batch)
    started = time.perf_counter()
    load = CONTENDERS[contender]()
    imported = time.perf_counter()
    run = load(path)
    logits = run(x)
    first = time.perf_counter()
    run(x)
    calls = []
    while len(calls) < 5 or sum(calls) < seconds:
        before = time.perf_counter()
        run(x)
        calls.append(time.perf_counter() - before)
    return {
        "first result, with imports (s)": first - started,
        "first result, after imports (s)": first - imported,
        "steady (ms)": 1000 * statistics.median(calls),
        "logits": logits.tolist(),
    }


def in_process(*arguments):
    quiet = {name: value for name, value in os.environ.items() if not name.startswith("OPENBLAS_")}
    done = subprocess.run(
        [sys.executable, __file__, *map(str, arguments)], env=quiet, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{arguments} failed:\n{done.stderr[-3000:]}")
    return done.stdout


def compare(name, folder, args):
    """For each contender and figure, the median, least and most over the rounds."""
    rounds = {contender: [] for contender in CONTENDERS}
    for turn in range(args.rounds):
        for contender in np.roll(list(CONTENDERS), turn):
            job = (
                "--measure",
                contender,
                Path(folder, f"{name}.pb"),
                "--batch",
                args.batch,
                "--seconds",
                args.seconds,
            )
            rounds[contender].append(json.loads(in_process(*job).splitlines()[-1]))
    expected = np.array(rounds["TensorFlow"][0]["logits"])
    figures = {}
    for contender, results in rounds.items():
        error = max(np.abs(result.pop("logits") - expected).max() for result in results) / expected.std()
        if not error < 1e-3:
            sys.exit(f"{contender} is wrong on {name}: it is off by {error:.1e} of the logits' deviation.")
        columns = {figure: [result[figure] for result in results] for figure in results[0]}
        figures[contender] = {
            figure: {"median": statistics.median(values), "least": min(values), "most": max(values)}
            for figure, values in columns.items()
        }
    return figures


def report(results):
    names = list(next(iter(results.values()))["jaxflow"])
    print("| network | contender |", " | ".join(names), "|\n" + "| --- " * (2 + len(names)) + "|")
    for network, figures in results.items():
        for contender, own in figures.items():
            cells = ["{median:.2f} ({least:.2f} to {most:.2f})".format(**own[name]) for name in names]
            print(f"| {network} | {contender} |", " | ".join(cells), "|")
    ratios = {}
    for network, figures in results.items():
        steady = {contender: own["steady (ms)"]["median"] for contender, own in figures.items()}
        ratios[network] = {peer: steady["jaxflow"] / steady[peer] for peer in ("JAX by hand", "TensorFlow")}
        by_hand, session = ratios[network].values()
        verdict = "within" if by_hand <= MOST_SLOWDOWN else "OVER"
        print(
            f"\n{network}: a steady call takes {by_hand:.2f}x the time of JAX by hand ({verdict} "
            f"{MOST_SLOWDOWN}x), and {session:.2f}x that of TensorFlow.",
            end="",
        )
    print()
    return ratios


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--networks", nargs="+", choices=SIDES, default=list(SIDES))
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=1.5, help="of steady calls in each process")
    parser.add_argument("--json", metavar="FILE", type=Path)
    parser.add_argument("--freeze", help=argparse.SUPPRESS)
    parser.add_argument("--measure", nargs=2, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.freeze:
        for name in args.networks:
            freeze(name, args.freeze)
    elif args.measure:
        print(json.dumps(measure(args.measure[0], Path(args.measure[1]), args.batch, args.seconds)))
    else:
        with tempfile.TemporaryDirectory() as folder:
            in_process("--freeze", folder, "--networks", *args.networks)
            results = {name: compare(name, folder, args) for name in args.networks}
        setting = {"batch": args.batch, "rounds": args.rounds, "cores": os.cpu_count(), "jax": version("jax")}
        print(", ".join(f"{name} {value}" for name, value in setting.items()), "- median (least to most)\n")
        ratios = report(results)
        if args.json:
            args.json.write_text(
                json.dumps({**setting, "results": results, "steady ratios": ratios}, indent=1)
            )


if __name__ == "__main__":
    main()

"""Data-parallel training in two CPU processes on this machine. It starts both itself."""

import argparse
import socket
import subprocess
import sys

import jax
import optax

import jaxflow as jf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--quick", action="store_true", help="a short run")
parser.add_argument("--coordinator", help="the host:port of process 0")
parser.add_argument("--process", type=int, help="this process's number")
args = parser.parse_args()

if args.process is None:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, *sys.argv, "--coordinator", address, "--process"]
    workers = [subprocess.Popen([*command, str(number)]) for number in range(2)]
    statuses = [worker.wait() for worker in workers]
    sys.exit(any(statuses))

jax.config.update("jax_platforms", "cpu")
jax.distributed.initialize(
    args.coordinator,
    num_processes=2,
    process_id=args.process,
    coordinator_bind_address=args.coordinator,
    cluster_detection_method="deactivate",
)

# From here on, both run the same code. Each batch of 64 is split between them.
train, test = (part.map(lambda image, label: (image / 16, label)) for part in jf.datasets.digits())
trainer = jf.Trainer(
    optax.adam(3e-3),
    optax.softmax_cross_entropy_with_integer_labels,
    metrics={"accuracy": jf.metrics.Accuracy()},
)
model = jf.models.mlp([64, 128, 10], seed=0)
run = trainer.fit(model, train, batch_size=64, epochs=2 if args.quick else 20, mesh="auto")
scores = trainer.evaluate(run.model, test, batch_size=64, mesh="auto", verbose=0)
print(f"process {jax.process_index()} of {jax.process_count()}: test accuracy {scores['accuracy']:.4f}")

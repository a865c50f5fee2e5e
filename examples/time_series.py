"""Forecast a series one step ahead from a sliding window, and test on its last fifth.

The baseline is the better of two: the last value, and the value a season ago. Without a path it uses a
made-up series.
"""

import argparse

import numpy as np
import optax

import jaxflow as jf

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("path", nargs="?", help="a CSV file with one row for each time step")
parser.add_argument("--column", default="Passengers", help="the column to forecast")
parser.add_argument("--season", type=int, default=12, help="the number of steps in a season")
parser.add_argument("--quick", action="store_true", help="a short run")
args = parser.parse_args()

if args.path:
    (series,) = jf.io.read_csv(args.path, columns=[args.column], dtypes=float).to_arrays().values()
    series = np.asarray(series)
else:
    t = np.arange(200)
    series = t + 20 * np.sin(2 * np.pi * t / args.season) + np.random.default_rng(0).normal(size=200)
if np.isnan(series).any():
    parser.error(f"{args.column} has {np.isnan(series).sum()} gaps; fill them first")

# The model sees changes, since the level of a growing series leaves the range that it was trained on.
changes, window = np.diff(series), args.season + 1
cut = len(changes) * 4 // 5
scale = jf.preprocessing.Normalization().adapt(changes[:cut])
x = scale(changes)
windows = jf.preprocessing.timeseries_dataset_from_array
train = windows(x[:cut], x[window:cut], window, batch_size=16, shuffle=True)
test = windows(x, x[window:], window, start_index=cut - window)

trainer = jf.Trainer(optax.adam(1e-2), optax.squared_error)
run = trainer.fit(jf.models.mlp([window, 1]), train, epochs=20 if args.quick else 100, verbose=0)

actual, last = series[cut + 1 :], series[cut:-1]
forecast = last + scale.inverse()(run.model.predict(test)[:, 0])
season_ago = series[cut + 1 - args.season : -args.season]
error, *baselines = (np.abs(guess - actual).mean() for guess in (forecast, last, season_ago))
print(f"test MAE: {error:.4f} (last value or last season: {min(baselines):.4f})")

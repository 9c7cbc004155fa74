"""Reads a run's Parquet files with pandas alone: python analysis/pandas_tour.py RUN_FOLDER."""

import io
import sys

import numpy as np
import pandas as pd
from PIL import Image

# There is one row per attack. For a large run, name the columns, because seeds and images are nearly all the bytes.
attacks = pd.read_parquet(f"{sys.argv[1]}/attacks")

cells = attacks.groupby(["generator", "classifier", "strategy", "eps"])
print(cells.agg(attacks=("success", "size"), fooled=("success", "mean"), images=("generator_calls", "mean")))

fooled = attacks[attacks.success]
print(pd.crosstab(fooled.label_name, fooled.prediction_name))

# Seeds are flat float32 arrays, and no final seed is further than ε from its start.
distance = np.abs(np.stack(attacks.seed) - np.stack(attacks.start_seed)).max(axis=1)
print("inside the ball:", (distance <= attacks.eps).all())

# Images are PNG bytes.
first = attacks.iloc[0]
print(first.attack_id, Image.open(io.BytesIO(first.image)).size, "label", first.label_name, "→", first.prediction_name)

"""Write the next forecast of each meter from a saved snapshot."""

import argparse
import csv
import json
import sys

import torch
from forecaster import QuantileGRU
from series import simulate


def main():
    ap = argparse.ArgumentParser(description=__doc__)
    ap.add_argument("snapshot")
    ap.add_argument("--params", default="params.json")
    args = ap.parse_args()
    with open(args.params) as fh:
        p = json.load(fh)
    model = QuantileGRU(p["hidden"], p["horizon"], p["quantiles"]).eval()
    model.load_state_dict(torch.load(args.snapshot))
    load = torch.from_numpy(simulate(p["meters"], p["hours"], p["seed"]))
    with torch.no_grad():
        forecast = model(load[:, -p["lookback"] :])
    out = csv.writer(sys.stdout)
    out.writerow(["meter", "hour"] + [f"q{q:g}" for q in p["quantiles"]])
    for meter, rows in enumerate(forecast.tolist()):
        for ahead, row in enumerate(rows):
            out.writerow([meter, p["hours"] + ahead] + [f"{v:.3f}" for v in row])


if __name__ == "__main__":
    main()

"""Times pyro-cl beside its peers, in one run on a quiet machine: `make speed`."""

import argparse
import itertools

import jobs
import pandas
import steps
import torch

NETWORKS = ["784-100-100-10", "784-256-256-10", "784-1200-10", "300-150-80-40-20", "convnet"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*NETWORKS, "jobs"], help="layer sizes, convnet or jobs")
    parser.add_argument("--seconds", type=float, default=0.5, help="for each contestant in each round")
    parser.add_argument("--compile", action="store_true", help="give our steps compile=True, and leave prediction out")
    parser.add_argument("--csv", help="a file to write the table to")
    options, tables = parser.parse_args(), []
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads. A ratio is their time over ours.")
    for part in options.parts:
        if part == "jobs":
            rows = jobs.own_model_rows(options.seconds), jobs.ninety_percent_rows(), jobs.ewc_rows(), jobs.help_rows()
        else:
            rows = (
                steps.step_rows(part, options.seconds, options.compile),
                [] if options.compile else steps.prediction_rows(part),
            )
        table = pandas.DataFrame(itertools.chain(*rows), columns=["work", "against", "their ms", "our ms", "target"])
        table[["their ms", "our ms"]] *= 1000
        table["ratio"] = table["their ms"] / table["our ms"]
        tables.append(table.assign(met=table["ratio"] >= table["target"]).round(2))
        print(f"\n{part}\n{tables[-1].to_string(index=False)}", flush=True)
    if options.csv:
        pandas.concat(tables, keys=options.parts, names=["part", "row"]).droplevel("row").to_csv(options.csv)


if __name__ == "__main__":
    main()

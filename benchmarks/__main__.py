import argparse
import importlib
import os

SUITES = {
    "products": ["matvec"],
    "ridge": ["ridge", "small"],
    "coefficient": ["squared", "lasso", "series"],
    "derivative_penalty": ["denovas", "denovas_large"],
    "gradients": ["gradient", "gradient_memory", "path", "tasks", "forces", "forces_large"],
    "accuracy": ["float32", "tuned"],
    "selection": [
        "weak",
        "ablation",
        "six",
        "others",
        "pumadyn",
        "selection_speed",
        "selection_large",
    ],
    "selection_real": ["selection_real"],
    "scale": ["exact_large", "centers", "growth"],
    "gaussian_process": ["gp_accuracy", "gp_speed", "gp_large", "gp_tuned"],
    "estimators": ["classifier", "intervals"],
    "interfaces": ["interfaces"],
    "accelerator": [
        "accelerator",
        "accelerator_tests",
        "accelerator_products",
        "accelerator_ridge",
        "accelerator_scale",
        "accelerator_gp",
    ],
}
MODULES = {name: module for module, names in SUITES.items() for name in names}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument(
        "names", nargs="+", choices=MODULES, metavar="NAME", help=", ".join(MODULES)
    )
    parser.add_argument("--data", help="a directory of NAME/data.csv.gz, with the target last")
    parser.add_argument("--draws", type=int, default=20, help="of each selection problem")
    parser.add_argument("--methods", nargs="+", help="'ours', or selection methods in baselines.py")
    parser.add_argument(
        "--rows", type=int, nargs="+", help="the sizes for `accelerator_ridge` and `accelerator_gp`"
    )
    parser.add_argument("--sets", nargs="+", help="the data sets, problems or stages to run")
    options = parser.parse_args()
    # Each method runs in a process of its own, and must find the accelerator's memory free.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    for name in options.names:
        print(f"\n## {name}", flush=True)
        getattr(importlib.import_module(f"benchmarks.{MODULES[name]}"), f"benchmark_{name}")(
            options
        )

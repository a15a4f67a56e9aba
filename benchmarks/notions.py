"""Which learners are stable in which of Kutin and Niyogi's senses: `python -m benchmarks.notions`."""

import argparse
from typing import Any

import numpy as np

import jaxstab as js

SIZES = (40, 360)
# A batch of SVM fits costs about the cube of the size.
SVM_SIZES = (20, 80)
FAILURE = 0.1
NOTIONS = ("uniform_hypothesis", "weak_hypothesis", "weak_error", "cv", "overlap", "training")
# In 0-1 loss these turn on a change of 0 or 1, so only its rate can fall.
_ALL_OR_NOTHING = ("weak_hypothesis", "cv", "training")
_POPULATION, _COLUMNS = 2048, 5


def learners() -> dict[str, tuple[js.Learner, js.Loss]]:
    """Each learner, with a bounded loss that reads its output."""
    return {
        "ridge, squared cut at 1": (js.Ridge(), js.losses.Squared(clip=1)),
        "logistic, Brier": (js.Logistic(), js.losses.Brier()),
        "5-NN, 0-1": (js.KNNClassifier(k=5), js.losses.ZeroOne()),
        "linear SVM, hinge cut at 2": (js.SVM(), js.losses.Hinge(clip=2)),
        "AdaBoost, hinge cut at 2": (js.AdaBoost(), js.losses.Hinge(clip=2)),
        "network of 8 units, Brier": (js.MLPClassifier(hidden=(8,), steps=200), js.losses.Brier()),
    }


def population() -> tuple[np.ndarray, np.ndarray]:
    """A finite population, on which risks and maxima are exact."""
    rng = np.random.default_rng(0)
    X = rng.normal(size=(_POPULATION, _COLUMNS))
    return X, 1 * (X.sum(axis=1) > rng.logistic(size=_POPULATION))


def cell(simulations: tuple[Any, ...], notion: str, loss: js.Loss) -> str:
    """β or η at the larger size, and the power of m that it follows."""
    curves = [getattr(simulation, notion) for simulation in simulations]
    if isinstance(loss, js.losses.ZeroOne) and notion in _ALL_OR_NOTHING:
        name, (first, last) = "η", (curve.failure(0.5) for curve in curves)
    else:
        failure = 0.0 if notion == "uniform_hypothesis" else FAILURE
        name, (first, last) = "β", (curve.beta(failure) for curve in curves)
    if not (first and last):
        return f"{name} = {last:.2g}"
    power = round(float(np.log(last / first) / np.log(curves[1].m / curves[0].m)), 1) + 0.0
    return f"{name} = {last:.2g} ({f'{power:.1f}'.replace('-', '−')})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="run only the learners whose name holds one of these")
    parser.add_argument("--repeats", type=int, default=400)
    arguments, table = parser.parse_args(), population()
    options = {"repeats": arguments.repeats, "fresh": _POPULATION, "deleted": 0, "progress": False}
    print("| learner, loss | m | " + " | ".join(NOTIONS).replace("_", " ").replace("cv", "CV") + " |")
    print("|---" * (2 + len(NOTIONS)) + "|")
    for name, (learner, loss) in learners().items():
        if arguments.words and not any(word in name for word in arguments.words):
            continue
        sizes = SVM_SIZES if isinstance(learner, js.SVM) else SIZES
        scaling = js.simulate_sizes(learner, table, sizes=sizes, loss=loss, key=0, **options)
        scaling.check()
        cells = (cell(scaling.simulations, notion, loss) for notion in NOTIONS)
        print(f"| {name} | {sizes[0]} to {sizes[1]} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()

"""Wrote the archives here, each with its own release, on Python 3.11 and JAX 0.10.2.

    PYTHONPATH=<a checkout of the release>:tests python -P -m released.write

0.1.0 is commit c469ff6, 0.2.0 is 79cca68, and a later release is the commit that added its archive. Never
write an archive with later code: it stands for the files that users hold.
"""

import io
import json
import math
import pathlib
import pickle
import tarfile

import numpy as np

import jaxstab as js
from released import describe, objects, objects_0_2, parts
from released.objects import TWO, X, Y, kn

HERE = pathlib.Path(__file__).parent


def results():
    ridge, squared, zero_one = js.Ridge(0.3), js.losses.Squared(), js.losses.ZeroOne()
    clipped, groups = js.losses.Squared(clip=1), list("aabbccddeefg")
    singular, lone = js.Ridge(0.0), np.c_[X, np.arange(12) == 4]
    variants = {
        "": (ridge, X, {}),
        "-failed": (singular, lone, {}),
        "-grouped": (ridge, X, {"groups": groups}),
        "-sampled": (ridge, X, {"pairs": 24}),
    }
    found = {}
    for variant, (learner, inputs, options) in variants.items():
        data, options, pair = (inputs, Y), {"loss": squared, **options}, [learner, js.Ridge(9.0)]
        found |= {
            f"Assessment{variant}": js.assess(learner, *data, **options),
            f"Stability{variant}": js.stability(learner, *data, **options),
            f"Comparison{variant}": js.compare(*pair, *data, **options),
            f"Selection{variant}": js.select(pair, *data, **options),
            f"Diagnosis{variant}": js.diagnose(learner, *data, top=3, **options),
        }
    draw, rule = js.examples.UnitInterval(0.4, 0.1), js.examples.ThresholdRule()
    small = {"loss": zero_one, "repeats": 12, "fresh": 32, "classes": 2, "key": 0}
    scaling = js.simulate_sizes(rule, draw, sizes=(6, 8, 10), **small)
    curves = js.stability_curves(ridge, X[:6], Y[:6], loss=clipped)
    simulation, bound = scaling.simulations[0], js.bounds.EfronStein()
    stated = js.Constants(1000, range=(0, 1), estimate=0.2, beta={2: 1e-3, math.inf: 2e-3})
    return found | {
        "Assessment-proved": js.assess(js.KNNClassifier(1), X, TWO, loss=zero_one),
        "Assessment-float32": js.assess(ridge, X, Y, loss=squared, dtype="float32"),
        "Selection-grid": js.select(ridge, X, Y, loss=squared, grid={"alpha": [0.1, 1.0, 9.0]}),
        "Selection-own": js.select([parts.Shrunk(), ridge], X, Y, loss=squared),
        "Selection-functions": js.select(
            [objects.learners()["GradientLearner"][0], ridge], X, Y, loss=squared
        ),
        "Tuning": js.tune(ridge, X, Y, loss=squared, steps=4),
        "Tuning-grouped": js.tune(ridge, X, Y, loss=squared, steps=4, groups=groups),
        "Tuning-bound": js.tune(ridge, X, Y, loss=clipped, steps=4, objective=js.bounds.SecondMoment()),
        "Interval": found["Assessment"].interval,
        "Interval-failed": found["Assessment-failed"].interval,
        "Interval-bound": bound(stated, delta=0.05, side="upper"),
        "Table": found["Diagnosis"].rows,
        "Table-selection": found["Selection"].table,
        "LearnerReport": js.check_learner(ridge, X, Y, checks=["symmetry", "one_trace"]),
        "Scaling": scaling,
        "Decay": scaling.decay(),
        "Simulation": simulation,
        "Curve-simulated": simulation.cv,
        "StabilityCurves": curves,
        "StabilityCurves-failed": js.stability_curves(singular, lone[:6], Y[:6], loss=clipped),
        "Curve": curves.cv,
        "Inputs": js.bounds.Inputs(100, range=2, estimate=0.5),
        "Constants": stated,
        "Constants-batch": js.Constants(np.array([100, 1000]), range=1, uniform=np.array([1e-2, 1e-3])),
        "Constants-proved": js.proved_constants(js.KNNClassifier(1), n=1000, loss=zero_one),
        "Constants-simulated": simulation.constants(0.05),
        "Constants-measured": bound.read(found["Stability"], 0.05),
        "Stable": kn.Stable(1000, "training", beta=1e-3, failure=1e-9, range=(0, 1), estimate=0.1),
        "StableCurve": kn.constants(curves, "cv", delta=0.05),
        "DifferenceBounded": kn.DifferenceBounded(1000, b=1.0, c=1e-3, failure=1e-9),
    }


def entries():
    """Each object, with what it does beyond holding its contents."""
    found, others = results(), objects.others()
    learners = {name: (*given, {}) for name, given in objects.learners().items()}
    if js.__version__ != "0.1.0":
        found |= objects_0_2.results()
        others |= objects_0_2.others()
        learners |= objects_0_2.learners()
    if js.__version__ not in ("0.1.0", "0.2.0"):
        from released import objects_0_3

        found |= objects_0_3.results()
        others |= objects_0_3.others()
        learners |= objects_0_3.learners()
    for name, result in found.items():
        yield f"results/{name}", result, {"readings": describe.readings(result)}
    for name, (learner, inputs, y, options) in learners.items():
        fitted = js.fit(learner, inputs, y, **options)
        new, needed = objects_0_2.new_rows(inputs, options)
        predicted = {
            "outputs": np.asarray(fitted.outputs(new, **needed)).tolist(),
            "predictions": np.asarray(fitted.predict(new, **needed)).tolist(),
        }
        yield f"learners/{name}", learner, {}
        yield f"fits/{name}", fitted, predicted
    for name, (function, given, options) in objects.callables().items():
        value = objects.value_of(function, given, options)
        assert np.isfinite(value).all(), name
        yield f"callables/{name}", function, {"value": value.tolist()}
    for name, value in others.items():
        yield f"others/{name}", value, {}
    yield "others/failed-fit", js.fit(js.Ridge(0.0), np.c_[X, X], Y), {}


def main():
    files, expected = {}, {}
    for name, value, behaviour in entries():
        expected[name] = {"contents": describe.contents(value), "text": str(value), **behaviour}
        if name.startswith("results/Certifi"):
            expected[name]["outputs"] = objects_0_2.certified_outputs(name, value)
        files[f"{name}.pickle"] = pickle.dumps(value)
        # A function is no plain data.
        if name.startswith("results") and name != "results/Selection-functions":
            files[f"{name}.json"] = json.dumps(value.to_dict(), allow_nan=False).encode()
    files["expected.json"] = json.dumps(expected).encode()
    with tarfile.open(HERE / f"stored-{js.__version__}.tar.xz", "w:xz") as archive:
        for name, data in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


if __name__ == "__main__":
    main()

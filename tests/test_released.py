"""Files written by each release still open."""

import json
import pathlib
import pickle
import re
import tarfile

import jax
import numpy as np
import pytest
from released import describe, objects, objects_0_2, objects_0_3

import jaxstab as js
from jaxstab._core.flags import for_console
from jaxstab._data.problem import prepare

HERE = pathlib.Path(__file__).parent / "released"
FILES, EXPECTED = {}, {}
for release in ("0.1.0", "0.2.0", "0.3.0"):
    with tarfile.open(HERE / f"stored-{release}.tar.xz") as archive:
        FILES |= {f"{release}/{member.name}": archive.extractfile(member).read() for member in archive}
    recorded = json.loads(FILES.pop(f"{release}/expected.json"))
    EXPECTED |= {f"{release}/{name}": each for name, each in recorded.items()}
LEARNERS = {name: (*given, {}) for name, given in objects.learners().items()}
LEARNERS |= objects_0_2.learners() | objects_0_3.learners()
CALLABLES = objects.callables()


def opened(file):
    return pickle.loads(FILES[file]) if file.endswith(".pickle") else js.from_dict(json.loads(FILES[file]))


def entries(folder):
    return [entry for entry in EXPECTED if entry.split("/")[1] == folder]


def name_of(entry):
    return entry.rpartition("/")[2]


def assert_agree(found, recorded, message=""):
    assert np.shape(found) == np.shape(recorded), message
    if np.asarray(recorded).dtype.kind == "f":
        np.testing.assert_allclose(found, recorded, rtol=2e-5, atol=1e-7, err_msg=message)
    else:
        assert np.asarray(found).tolist() == recorded, message


def words(text):
    return re.findall(r"-?[\w.]*\w", re.sub(r" at 0x\w+", "", text))


@pytest.mark.parametrize("file", FILES)
def test_a_stored_file_opens_whole(file):
    value, expected = opened(file), EXPECTED[file.rpartition(".")[0]]
    # Fields and printed words may be added, but none lost or changed.
    for copy in (value, jax.tree.map(lambda leaf: leaf, value), pickle.loads(pickle.dumps(value))):
        found = describe.contents(copy)
        assert {path: found.get(path) for path in expected["contents"]} == expected["contents"]
    text, vacuous_bounds = re.subn(r"  Efron–Stein bound .*; vacuous\n", "", expected["text"])
    # Such a bound is kept, but not printed.
    assert not vacuous_bounds or value.intervals["efron_stein"].vacuous
    printed = iter(words(str(value)))
    assert all(word in printed for word in words(for_console(text))), f"{text}\nbecame\n{value}"
    for name, recorded in expected.get("readings", {}).items():
        assert_agree(getattr(value, name), recorded, name)


@pytest.mark.parametrize("entry", entries("fits"))
def test_a_stored_fit_predicts_as_it_did(entry):
    fitted = opened(f"{entry}.pickle")
    _, inputs, _, options = LEARNERS[name_of(entry)]
    new, needed = objects_0_2.new_rows(inputs, options)
    assert_agree(fitted.outputs(new, **needed), EXPECTED[entry]["outputs"])
    assert_agree(fitted.predict(new, **needed), EXPECTED[entry]["predictions"])


@pytest.mark.parametrize("file", [file for file in FILES if "/results/Certifi" in file])
def test_a_stored_certificates_model_predicts_as_it_did(file):
    entry = file.rpartition(".")[0]
    assert_agree(objects_0_2.certified_outputs(entry, opened(file)), EXPECTED[entry]["outputs"])


@pytest.mark.parametrize("entry", [entry for entry in entries("learners") if "from_sklearn" not in entry])
def test_a_stored_learner_equals_one_made_today(entry):
    assert opened(f"{entry}.pickle") == LEARNERS[name_of(entry)][0]


HOLDERS = ("Pipeline", "GradientLearner-sgd", "MLP", "from_sklearn", "own", "Tuned-from_sklearn")


@pytest.mark.parametrize("entry", [entry for entry in entries("learners") if name_of(entry) in HOLDERS])
def test_a_stored_learner_that_holds_other_objects_fits_as_it_did(entry):
    _, X, y, _ = LEARNERS[name_of(entry)]
    fitted = js.fit(opened(f"{entry}.pickle"), X, y)
    assert_agree(fitted.outputs(objects.NEW), EXPECTED[entry.replace("learners", "fits")]["outputs"])


@pytest.mark.parametrize("entry", entries("callables"))
def test_a_stored_loss_kernel_or_bound_gives_what_it_gave(entry):
    stored, (fresh, given, options) = opened(f"{entry}.pickle"), CALLABLES[name_of(entry)]
    assert stored == fresh
    assert_agree(objects.value_of(stored, given, options), EXPECTED[entry]["value"])


@pytest.mark.parametrize(
    "space", [js, js.bounds, js.bounds.kutin_niyogi, js.bounds.published, js.losses, js.kernels, js.examples]
)
def test_public_classes_pickle_under_public_names(space):
    classes = [member for name in space.__all__ if isinstance(member := getattr(space, name), type)]
    assert [cls for cls in classes if b"._" in pickle.dumps(cls)] == []
    assert pickle.loads(pickle.dumps(classes)) == classes != []


def called_directly(name):
    return name if name == "Pipeline" else pytest.param(name, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "name", [called_directly(name) for name in objects.learners() if "sklearn" not in name]
)
def test_a_learners_own_methods_work_outside_any_trace(name, x64):
    learner, X, y, _ = LEARNERS[name]
    expected = np.array(EXPECTED[f"0.1.0/fits/{name}"]["outputs"], float).tolist()
    problem, new = prepare(learner, X, y), objects.NEW[:, : X.shape[1]]
    learner, X, y = problem.learner, jax.device_put(problem.X), jax.device_put(problem.y)
    models = [learner.fit(X, y)]
    if learner.has_fit_weighted:
        models.append(learner.fit_weighted(X, y, jax.numpy.ones(len(X), X.dtype)))
    for model in models:
        found = [learner.predict(model, x) for x in jax.device_put(new.astype(X.dtype))]
        assert_agree(np.array(found, float), expected)

"""Imports run one way, and every public name is documented."""

import ast
import graphlib
import pathlib
import re
import types

import jaxstab as js

ROOT = pathlib.Path(__file__).parents[1]
PACKAGE = ROOT / "jaxstab"
PAGE = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
ROWS = re.findall(r"^\| (`.*?) \|", PAGE.partition("\n## ")[0], re.M)
LAYER = {name: k for k, row in enumerate(ROWS) for name in re.findall(r"`(\w+)", row)}
SPACES = [js, js.losses, js.kernels, js.plot, js.examples, js.datasets, js.extend, js.bounds]
SPACES += [js.metrics, js.bounds.tools, js.bounds.published, js.bounds.kutin_niyogi]


def imports():
    """For each module but a package's `__init__`, the modules of the package that it imports."""
    paths = {
        ".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in PACKAGE.rglob("*.py")
    }
    graph = {module: set() for module in paths if not module.endswith("__init__")}
    for module, used in graph.items():
        for node in ast.walk(ast.parse(paths[module].read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("jaxstab"):
                source = node.module.split(".")[1:]
                for alias in node.names:
                    member = ".".join([*source, alias.name])
                    used.add(member if member in paths or not source else ".".join(source))
    return graph


def folder(module):
    return module.partition(".")[0]


def test_the_manual_lists_every_part_of_the_package():
    assert {folder(module) for module in imports()} | {"datasets"} == set(LAYER)


def test_imports_run_one_way():
    graph = imports()
    graphlib.TopologicalSorter(graph).prepare()
    crossing = [(a, b) for a, used in graph.items() for b in used if folder(a) != folder(b)]
    assert [(a, b) for a, b in crossing if LAYER[folder(b)] >= LAYER[folder(a)]] == []


def test_one_loop_visits_the_pairs():
    callers = [
        path.relative_to(PACKAGE).as_posix()
        for path in PACKAGE.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.Call) and getattr(node.func, "id", None) == "PairJob"
    ]
    assert set(callers) == {"_engine/pairs.py"}


def test_the_manuals_three_addresses_exist():
    addresses = re.findall(r"`(?:\w+\.)?(\w+)`, in `([\w/]+\.py)`", PAGE)
    assert len(addresses) == 3
    for name, path in addresses:
        assert re.search(rf"(def|class) {name}\(", (PACKAGE / path).read_text(encoding="utf-8"))


def test_the_tests_mirror_the_package():
    folders = {path.parent.name for path in ROOT.glob("tests/*/test_*.py")}
    assert folders <= {name.lstrip("_") for name in LAYER}


def test_the_api_page_lists_every_public_name():
    page = (ROOT / "docs/api.md").read_text(encoding="utf-8")
    assert [name for space in SPACES for name in space.__all__ if not re.search(rf"[`.]{name}\b", page)] == []
    assert sorted(name for name in vars(js) if not name.startswith("_")) == sorted(js.__all__)


def test_every_public_name_and_member_has_a_docstring():
    named = {f"{space.__name__}.{name}": getattr(space, name) for space in SPACES for name in space.__all__}
    # A dataclass without a docstring gets its signature for one.
    missing = [
        k for k, v in named.items() if not v.__doc__ or v.__doc__.startswith(k.rpartition(".")[2] + "(")
    ]
    for cls in (value for value in named.values() if isinstance(value, type)):
        for name in (name for name in dir(cls) if not name.startswith("_")):
            found = [vars(base)[name] for base in cls.__mro__ if name in vars(base)]
            is_code = isinstance(found[0], types.FunctionType | property | classmethod | staticmethod)
            if is_code and name not in getattr(cls, "_field_names", ()) and not any(f.__doc__ for f in found):
                missing.append(f"{cls.__name__}.{name}")
    assert missing == []


def test_the_engine_asks_learners_and_refits_only_what_is_public():
    """A built-in may not override a private member of the contract, which a user could not."""

    def private(cls):
        return {name for name in vars(cls) if re.match("_[a-z]", name)} - set(vars(js.Learner.__base__))

    def descendants(cls):
        return [each for child in cls.__subclasses__() for each in (child, *descendants(child))]

    contract = [js.Learner, js.Refits, js.Transform, js.extend.Wrapper, js.extend.HostLearner]
    contract += [js.extend.BlockRefits, js.extend.SparseRefits, js.extend.FactoredSmoother.__base__]
    for base in contract:
        built_ins = [
            cls for cls in descendants(base) if re.fullmatch(r"jaxstab(\._learners.*)?", cls.__module__)
        ]
        assert [
            (cls, private(cls) & private(base)) for cls in built_ins if private(cls) & private(base)
        ] == []

"""The examples in the README, the manual and the docstrings run, and print what they claim."""

import doctest
import importlib
import os
import pathlib
import pkgutil
import re
import runpy
import socket
import subprocess
import sys

import jax
import numpy as np
import pytest

import jaxstab as js

ROOT = pathlib.Path(__file__).parents[1]
MODULES = [
    importlib.import_module(found.name)
    for found in pkgutil.walk_packages(js.__path__, "jaxstab.")
    if "__main__" not in found.name
]
FOUND = [test for module in (js, *MODULES) for test in doctest.DocTestFinder().find(module) if test.examples]
EXAMPLES = list({test.name: test for test in FOUND}.values())


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda test: test.name)
def test_docstring(example):
    example.globs |= {"js": js, "np": np, "jax": jax, "jnp": jax.numpy}
    assert doctest.DocTestRunner().run(example).failed == 0


def test_the_readme_shows_real_output(capsys, monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "1")  # starting workers would cost more than the forest's fits
    with jax.numpy_dtype_promotion("standard"):  # optax mixes floats with its integer count of steps
        exec("".join(blocks("README.md", "python")), {})
    shown = blocks("README.md", "text")
    assert capsys.readouterr().out == "".join(shown)
    monkeypatch.setattr("sys.argv", ["jaxstab"])
    runpy.run_module("jaxstab", run_name="__main__")
    assert capsys.readouterr().out.endswith(shown[0])


def examples(page):
    """A block that starts with a file's name is a script, which needs a process of its own."""
    return [code for code in blocks(page, "python") if not re.match(r"# \w+\.py", code)]


PAGES = [page.relative_to(ROOT).as_posix() for page in sorted(ROOT.glob("docs/**/*.md"))]
QUICK_PAGES = (
    "docs/data.md",
    "docs/learners.md",
    "docs/extending.md",
    "docs/research.md",
    "docs/learners/pipelines.md",
)


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, marks=() if page in QUICK_PAGES else pytest.mark.slow)
        for page in PAGES
        if examples(page) and page != "docs/compiling.md"
    ],
)
def test_manual_page_runs_and_shows_real_output(page, capsys):
    names = {"__name__": __name__}
    exec("".join(examples(page)), names)
    printed = capsys.readouterr().out
    assert "js" in names
    assert [shown for shown in blocks(page, "text") if shown not in printed] == []


@pytest.mark.slow
def test_the_manuals_script_for_many_hosts_runs_on_one(tmp_path):
    (script,) = set(blocks("docs/devices.md", "python")) - set(examples("docs/devices.md"))
    X = np.random.default_rng(0).normal(size=(20, 3))
    np.save(tmp_path / "X.npy", X[:, 1:])
    np.save(tmp_path / "y.npy", X[:, 0])
    with socket.create_server(("127.0.0.1", 0)) as free:
        address = f"127.0.0.1:{free.getsockname()[1]}"
    command = [sys.executable, "-c", script, address, "1", "0"]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    assert "95% interval" in subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)


def test_the_manuals_settings_make_a_second_process_compile_nothing(tmp_path):
    script = f"""{blocks("docs/compiling.md", "python")[0]}
import jaxstab as js
jax.monitoring.register_event_listener(lambda event, **_: print(event))
js.leave_one_out(js.Ridge(), [0, 1, 2, 3], [1, 3, 2, 5])"""
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    first, second = (
        subprocess.check_output([sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True)
        for _ in range(2)
    )
    assert first.count("cache_misses") == second.count("cache_hits") > 0 == second.count("cache_misses")


def test_links_lead_somewhere():
    for page in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]:
        for target, anchor in re.findall(
            r"\]\((?!http)([^)#\s]*)#?([^)\s]*)\)", page.read_text(encoding="utf-8")
        ):
            linked = page.parent / target if target else page
            assert linked.exists(), f"{page.name} links to {target}"
            if anchor:
                titles = re.findall(r"^#+ (.*)", linked.read_text(encoding="utf-8"), re.MULTILINE)
                assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles]


def test_the_site_holds_every_page_and_every_notebook_cited():
    """Zensical's strict build checks neither."""
    listed = re.findall(r"[\w/-]+\.md", (ROOT / "mkdocs.yml").read_text(encoding="utf-8"))
    assert sorted(f"docs/{name}" for name in listed) == sorted(PAGES)
    text = "".join((ROOT / page).read_text(encoding="utf-8") for page in PAGES)
    cited = set(re.findall(r"\.\./notebooks/([\w-]+\.ipynb)", text))
    assert cited == {path.name for path in (ROOT / "docs/notebooks").iterdir()}

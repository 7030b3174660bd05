"""Each core lesson runs as a notebook, twice in one kernel, and obeys a changed constant."""

import re

import jupytext
import pytest
from nbclient import NotebookClient
from nbformat.v4 import new_code_cell
from support import CORE, TESTS, quick_constants, source, toy, train, values

# Jupyter puts a method among the built-ins while a cell runs, then frees it. By chance, a lesson's
# method can get its address. Here that is certain: one and the same method plays both parts.
AMONG_THE_BUILTINS = """
import builtins

class Adder:
    def loop(self):
        total = 0
        for i in tf.range(4):
            total += i
        return total

builtins.visitor = Adder().loop
"""
STILL_COMPILES = "assert tf.function(vars(builtins).pop('visitor'))() == 6"


def cells(name, constants):
    text = source(name)
    for constant, value in constants.items():
        text, edits = re.subn(rf"(?m)^({constant}: .*?) = .*", rf"\1 = {value!r}", text)
        assert edits == 1
    return jupytext.reads(text, "py:percent")


@pytest.mark.parametrize("name", CORE)
def test_twice_in_one_kernel(name, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(TESTS))
    monkeypatch.delenv("MPLBACKEND")
    task = {"TOTAL_STEPS": 1_500, **toy("Delayed", name)}
    first, second = (
        quick_constants(name, GAMMA=gamma, RUN_DIR=f"gamma_{gamma}", **task) for gamma in (0.9, 0.1)
    )
    notebook = cells(name, first)
    assert notebook.cells[0].cell_type == "markdown"
    assert notebook.cells[0].source.startswith("# Lesson")
    notebook.cells.insert(0, new_code_cell(AMONG_THE_BUILTINS))
    notebook.cells += [*cells(name, second).cells, new_code_cell(STILL_COMPILES)]
    NotebookClient(notebook, timeout=300, kernel_name="python3").execute()

    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert sum("image/png" in output.get("data", {}) for output in outputs) == 2
    assert not [output for output in outputs if "Warning" in output.get("text", "")]
    restored = train(name, **second)  # the budget is spent, so this only loads the checkpoint
    assert values(restored, [[-1]]) == pytest.approx([0.1], abs=0.35)  # and not 0.9

"""The direction of imports, and the interface that is promised."""

import ast
import inspect
import json
import re
from dataclasses import fields
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
import typer
from torch.distributed.run import get_args_parser

import fsl_fast
from fsl_cli.main import app
from fsl_fast.classifier.predictions import Predictions
from fsl_fast.datasets.episodes import Episodes
from fsl_fast.evaluation.advice import Advice
from fsl_fast.evaluation.result import Evaluation
from fsl_fast.methods import METHODS
from fsl_fast.methods.proto import Proto
from fsl_fast.training.loop import Progress

ROOT = Path(__file__).parents[1]
PACKAGES = {"fsl_kernels": ROOT / "kernels", "fsl_fast": ROOT, "fsl_cli": ROOT / "cli"}
# Each may import only those before it.
FOLDERS = "_utils io store datasets encoders methods inference training evaluation classifier web bench"
LAYERS = ["fsl_kernels", *(f"fsl_fast.{name}" for name in FOLDERS.split()), "fsl_fast", "fsl_cli"]
MODULES = {
    ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): ast.parse(path.read_text("utf-8"))
    for package, root in PACKAGES.items()
    for path in (root / package).rglob("*.py")
}


def imports(tree):
    """Wherever they stand: in a function, under TYPE_CHECKING, or as a module's name in a string."""
    names = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "an import is relative"
            names |= {name if (name := f"{node.module}.{x.name}") in MODULES else node.module for x in node.names}
        elif isinstance(node, ast.Constant) and "." in str(node.value):
            names.add(node.value)
    return names & MODULES.keys()


def layer(module):
    return next(index for index, name in enumerate(LAYERS) if f"{module}.".startswith(f"{name}."))


def test_imports_run_one_way():
    graph = {module: imports(tree) for module, tree in MODULES.items()}
    assert [(module, other) for module in graph for other in graph[module] if layer(other) > layer(module)] == []
    TopologicalSorter(graph).prepare()


def test_no_other_code_knows_a_method():
    files = {path.rpartition(".")[0] for path in METHODS.values()}
    users = {module for module, tree in MODULES.items() if imports(tree) & files}
    # Fine-tuning borrows one's loss for a backbone that has none.
    assert users - files == {"fsl_fast.training.fine_tuning"}


def test_the_commands_use_only_what_is_public_of_the_classifier():
    trees = [tree for module, tree in MODULES.items() if module.startswith("fsl_cli")]
    below = ("encoders", "inference")
    assert not [x for tree in trees for x in imports(tree) if x.startswith(tuple(f"fsl_fast.{name}" for name in below))]
    attributes = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    used = {node.attr for node in attributes if isinstance(node.value, ast.Name) and node.value.id == "classifier"}
    assert used and not [name for name in used if name.startswith("_")]


def commands(command=None, name="fslfast"):
    command = command or typer.main.get_command(app)
    yield name, [flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)]
    for own_name, own in getattr(command, "commands", {}).items():
        yield from commands(own, f"{name} {own_name}")


def members(thing):
    """Its own public methods and properties, but for the set_…_request methods that scikit-learn adds."""
    kinds = [kind for kind in getattr(thing, "__mro__", ()) if kind.__module__.startswith("fsl_")]
    found = {key: member for kind in reversed(kinds) for key, member in vars(kind).items()}
    return {
        key: member
        for key, member in found.items()
        if not key.startswith(("_", "set_")) and (inspect.isroutine(member) or isinstance(member, property))
    }


def interface():
    def signature(function):
        parameters = [x.replace(annotation=x.empty) for x in inspect.signature(function).parameters.values()]
        return str(inspect.Signature(parameters))

    exported = {name: getattr(fsl_fast, name) for name in fsl_fast.__all__ if name != "ops"}
    exported |= {f"ops.{name}": getattr(fsl_fast.ops, name) for name in fsl_fast.ops.__all__}
    found = {name: " ".join(flags) for name, flags in commands()}
    for name, thing in exported.items():
        found[name] = "made by fslfast" if name in ("ops.SupportSet", "StoppedError") else signature(thing)
        for key, member in members(thing).items():
            found[f"{name}.{key}"] = "property" if isinstance(member, property) else signature(getattr(thing, key))
    found |= {f"Predictions.{key}": signature(member) for key, member in members(Predictions).items()}
    for record in (Evaluation, Progress, Episodes, Advice):
        found[f"fields of {record.__name__}"] = " ".join(field.name for field in fields(record))
    return found | {"as_linear": signature(Proto.as_linear)}


def test_the_public_names_and_flags():
    """interface.json may gain entries. What it has once held must keep working."""
    assert interface() == json.loads(Path(__file__).with_name("interface.json").read_text())


@pytest.mark.parametrize("command", ["train", "eval", "embed"])
def test_torchrun_claims_no_flag(command):
    theirs = [flag for action in get_args_parser()._actions for flag in action.option_strings]
    ours = [flag for flag in dict(commands())[f"fslfast {command}"] if flag.startswith("--")]
    assert [flag for flag in ours if any(other.startswith(flag) for other in theirs)] == []


def test_the_docs_name_every_flag_and_their_links_hold():
    pages = {path: path.read_text("utf-8") for path in (ROOT / "README.md", *(ROOT / "docs").glob("*.md"))}
    flags = {flag for _, own in commands() for flag in own if re.match("--(?!no-)", flag)}
    named = set(re.findall(r"--[\w-]+", "".join(pages.values()).replace("--no-", "--")))
    assert flags - named == set()
    for path, text in pages.items():
        for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
            target = (path.parent / file).resolve() if file else path
            headings = re.findall("^#+ (.*)", pages.get(target, ""), re.MULTILINE)
            anchors = {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}
            assert target.exists() and (not anchor or anchor in anchors), f"{path.name}: {file}#{anchor}"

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
from fsl_fast.datasets.episodes import Episodes
from fsl_fast.evaluation.advice import Advice
from fsl_fast.evaluation.result import Evaluation
from fsl_fast.methods.proto import Proto
from fsl_fast.training.loop import Progress

ROOT = Path(__file__).parents[1]
PACKAGES = {"fsl_kernels": ROOT / "kernels", "fsl_fast": ROOT, "fsl_cli": ROOT / "cli"}
# Each may import those before it.
LAYERS = ["fsl_kernels", *(f"fsl_fast.{name}" for name in ("data", "backbones", "methods", "training", "report"))]
LAYERS += ["fsl_fast.classifying", "fsl_fast.bench", "fsl_fast.reproduction", "fsl_cli"]


def imports():
    """Of each module, but for those that serve only annotations."""
    files = {
        ".".join(path.relative_to(root).with_suffix("").parts).removesuffix(".__init__"): path
        for package, root in PACKAGES.items()
        for path in (root / package).rglob("*.py")
    }
    found = {}
    for module, path in files.items():
        tree = ast.parse(re.sub(r"if TYPE_CHECKING:\n(    .*\n)+", "", path.read_text("utf-8")))
        names = {alias.name for node in ast.walk(tree) if isinstance(node, ast.Import) for alias in node.names}
        for node in ast.walk(tree):
            if isinstance(node, ast.ImportFrom):
                assert not node.level, f"{module} has a relative import"
                names |= {name if (name := f"{node.module}.{x.name}") in files else node.module for x in node.names}
        found[module] = names & files.keys()
    return found


def test_imports_run_one_way():
    graph = imports()

    def reached(module, seen):
        for other in graph[module] - seen:
            seen.add(other)
            reached(other, seen)
        return seen

    def layer(module):
        return next((place for place, name in enumerate(LAYERS) if f"{module}.".startswith(f"{name}.")), None)

    for module in graph:
        others = reached(module, set())
        if module.startswith("fsl_kernels"):
            assert all(other.startswith("fsl_kernels") for other in others), module
        own = len(LAYERS) - 2 if layer(module) is None else layer(module)
        assert [other for other in others if (layer(other) or 0) > own] == [], module
    # The kernels' check on first use runs the operations that ask for it, so only the rest is free of cycles.
    TopologicalSorter({module: graph[module] for module in graph if not module.startswith("fsl_kernels")}).prepare()


def commands(command=None, name="fslfast"):
    command = command or typer.main.get_command(app)
    yield name, [flag for parameter in command.params for flag in (*parameter.opts, *parameter.secondary_opts)]
    for own_name, own in getattr(command, "commands", {}).items():
        yield from commands(own, f"{name} {own_name}")


def interface():
    def signature(function):
        parameters = [x.replace(annotation=x.empty) for x in inspect.signature(function).parameters.values()]
        return str(inspect.Signature(parameters))

    exported = {name: getattr(fsl_fast, name) for name in fsl_fast.__all__ if name != "ops"}
    exported |= {f"ops.{name}": getattr(fsl_fast.ops, name) for name in fsl_fast.ops.__all__}
    found = {name: " ".join(flags) for name, flags in commands()}
    for name, thing in exported.items():
        found[name] = "made by fslfast" if name in ("ops.SupportSet", "StoppedError") else signature(thing)
        for key, member in vars(thing).items() if inspect.isclass(thing) else ():
            if not key.startswith(("_", "set_")) and (
                inspect.isroutine(member) or isinstance(member, property)
            ):  # scikit-learn adds the set_…_request methods
                found[f"{name}.{key}"] = "property" if isinstance(member, property) else signature(getattr(thing, key))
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

"""The direction of imports, who may know what, and that the docs name all that is public."""

import ast
import inspect
import re
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
import typer
from torch.distributed.run import get_args_parser

import fsl_fast
from fsl_cli.main import app
from fsl_fast.classifier.predictions import Predictions
from fsl_fast.classifier.tasks import TASKS
from fsl_fast.methods import METHODS

ROOT = Path(__file__).parents[1]
PACKAGES = {"fsl_kernels": ROOT / "kernels", "fsl_fast": ROOT, "fsl_cli": ROOT / "cli"}
# Each may import only those before it.
FOLDERS = "_utils io store datasets encoders methods inference training evaluation classifier web bench"
LAYERS = ["fsl_kernels", *(f"fsl_fast.{name}" for name in FOLDERS.split()), "fsl_fast", "fsl_cli"]
# What joins a method to the rest of the library.
HOOKS = "check_use options_from_run select_features head_input apply_head condition_validated takes_plain_features"
HOOKS = {f"Method.{name}" for name in HOOKS.split()}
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


def test_there_are_twelve_folders():
    folders = {path.parent.name for path in (ROOT / "fsl_fast").glob("*/__init__.py")}
    assert folders == set(FOLDERS.split()) and len(folders) == 12


@pytest.mark.parametrize("front_end", ["fsl_cli", "fsl_fast.web"])
def test_the_front_ends_use_only_what_is_public_of_the_classifier(front_end):
    trees = [tree for module, tree in MODULES.items() if module.startswith(front_end)]
    insides = {f"fsl_fast.classifier.{name}" for name in ("extractor", "fitted", "fitting", "saving", "encoder_choice")}
    insides |= {"fsl_fast.encoders.encoder", "fsl_fast.encoders.pipeline", "fsl_fast.inference.scorer"}
    assert insides <= MODULES.keys()
    assert {name for tree in trees for name in imports(tree)} & insides == set()
    attributes = [node for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Attribute)]
    private = [node for node in attributes if re.match("_(?!_|replace$|asdict$)", node.attr)]
    assert [ast.unparse(node) for node in private if ast.unparse(node.value) != "self"] == []


def asks_for_a_kind(node):
    """Whether this code asks which task or which kind of method it has: by a trait, a type, a name or a key."""
    if isinstance(node, ast.Attribute):
        return node.attr in ("takes_patches", "has_heat_maps_")
    if isinstance(node, ast.Call) and ast.unparse(node.func) in ("isinstance", "issubclass"):
        kinds = {"PatchMethod", "PatchMatching", *(type(task).__name__ for task in TASKS.values())}
        return bool(kinds & set(re.findall(r"\w+", ast.unparse(node.args[1]))))
    if isinstance(node, ast.Compare):
        texts = {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)}
        return bool(texts & {"patches", "anomaly_threshold", "anomaly_score", "turned_away", *TASKS})
    return False


def test_no_other_code_knows_a_task():
    files = {type(task).__module__ for task in TASKS.values()}
    # What only several labels a photo need is reached through their task.
    files |= {"fsl_fast.inference.each_label", "fsl_fast.classifier.tasks.labelled_photos"}
    users = {module for module, tree in MODULES.items() if imports(tree) & files}
    # The labelling page reads the labels that it starts from itself, before there is any classifier.
    assert users - files == {"fsl_fast.classifier.tasks", "fsl_fast.web.labelling.session"}

    # Nor may it tell one by a name, or by a key that only that task adds to a summary or to the advice.
    signs = {*TASKS, "numbers", "thresholds", "iou", "kinds"}
    places = []
    for module, tree in MODULES.items():
        if module.startswith(("fsl_fast.classifier", "fsl_cli")) and not module.startswith("fsl_fast.classifier.tasks"):
            for node in ast.walk(tree):
                if isinstance(node, ast.Compare):
                    texts = {part.value for part in ast.walk(node) if isinstance(part, ast.Constant)}
                    if texts & signs or re.search(r"task_?\.name", ast.unparse(node)):
                        places.append(f"{module}:{node.lineno}")
    assert places == []


def asks_for_patches(node):
    """Whether this code asks if features or their encoder have patches."""
    if isinstance(node, ast.Attribute):
        return node.attr in ("has_patches", "lacks_patches_of")
    return isinstance(node, ast.Compare) and bool(re.search(r"\.(patches|patch_side|tiles) is", ast.unparse(node)))


PATCH_METHODS = ("methods.patch", "methods.parts.patch")


@pytest.mark.parametrize(
    ("asks", "own_files"),
    [
        (asks_for_a_kind, (*PATCH_METHODS, "classifier.tasks")),
        (asks_for_patches, (*PATCH_METHODS, "store", "encoders")),
    ],
)
def test_little_code_asks_which_task_or_method_it_has(asks, own_files):
    own = tuple(f"fsl_fast.{name}" for name in own_files)
    others = {module: tree for module, tree in MODULES.items() if not module.startswith(own)}
    places = [f"{module}:{node.lineno}" for module, tree in others.items() for node in ast.walk(tree) if asks(node)]
    assert 0 < len(places) < 10, places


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


def public_things():
    """Each public class and function with its name, and each one's members. Those of `Method` for us are left out."""
    exported = {name: getattr(fsl_fast, name) for name in fsl_fast.__all__ if name != "ops"}
    exported["Predictions"] = Predictions
    things = dict(exported)
    for name in exported.keys() - {"Features", "Scores", "PatchMethod"}:  # of which users need only the fields
        own = members(exported[name]).items()
        things |= {f"{name}.{key}": member for key, member in own if f"{name}.{key}" not in HOOKS}
    return things


def parameters(thing):
    function = getattr(thing, "__func__", thing)
    if isinstance(thing, property) or thing in (fsl_fast.StoppedError, Predictions):  # which only fslfast makes
        return []
    return [name for name in inspect.signature(function).parameters if name not in ("self", "cls", "args", "kwargs")]


def test_the_reference_names_every_function_and_argument():
    pages = "".join((ROOT / "docs" / page).read_text("utf-8") for page in ("python.md", "extending.md"))
    words = {word for name, thing in public_things().items() for word in [name.split(".")[-1], *parameters(thing)]}
    assert words - set(re.findall(r"\w+", pages)) == set()


@pytest.mark.parametrize("name", sorted(public_things()))
def test_a_public_docstring_has_every_parameter_and_an_example(name):
    thing = public_things()[name]
    docstring = inspect.getdoc(getattr(thing, "__func__", thing)) or ""
    assert docstring.partition("\n")[0].endswith(".")
    assert set(parameters(thing)) <= set(re.findall(r"\w+", docstring))
    assert ">>>" in docstring or isinstance(thing, property)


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

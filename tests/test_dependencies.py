"""An installed fslfast has neither the checkout nor the dev extra."""

import ast
import re
import sys
import tomllib
from importlib import metadata
from pathlib import Path

ROOT = Path(__file__).parents[1]
PACKAGES = [ROOT / "fsl_fast", ROOT / "kernels/fsl_kernels", ROOT / "cli/fsl_cli"]
OPTIONAL = {
    "faiss",
    "imagecodecs",
    "onnxruntime",
    "pandas",
    "pydicom",
    "pykeops",
}  # each is looked for before it is used


def test_the_packages_import_only_their_declared_dependencies():
    def plain(name):
        return re.match(r"[\w.-]+", name)[0].lower().replace("_", "-")

    declared = set(map(plain, tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["dependencies"]))
    imported = set()
    for path in (path for package in PACKAGES for path in package.rglob("*.py")):
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom):
                names = [node.module] if isinstance(node, ast.ImportFrom) else [alias.name for alias in node.names]
                imported |= {name.partition(".")[0] for name in names}
    imported -= sys.stdlib_module_names | OPTIONAL | {package.name for package in PACKAGES}
    makers = metadata.packages_distributions()
    assert {name for name in imported if not declared & set(map(plain, makers.get(name, [name])))} == set()

"""Compiles the native backend when the package is built. Without a compiler, the package is built without it."""

import runpy
import sysconfig
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class NativeBuildHook(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        build = runpy.run_path(str(Path(self.root, "kernels/fsl_kernels/native/build.py")))
        try:
            libraries = build["install"]()
        except (build["BuildError"], OSError) as error:
            self.app.display_warning(f"fslfast is built without its native backend: {error}")
            return
        if version != "editable":
            build_data["force_include"] |= {str(path): f"fsl_kernels/native/lib/{path.name}" for path in libraries}
            platform = sysconfig.get_platform().replace("-", "_").replace(".", "_")
            build_data |= {"pure_python": False, "tag": f"py3-none-{platform}"}

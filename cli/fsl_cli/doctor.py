"""`fslfast doctor`."""

import json
import sys
from typing import Any

from fsl_cli import options


def doctor(hardware: options.Hardware, as_json: options.Json = False) -> None:
    """Show versions, the device, the backend and where data is looked for, and check the backend's results."""
    from fsl_fast._utils.devices import choose_device
    from fsl_fast.bench.diagnosis import diagnose

    found = diagnose(choose_device(hardware.device), hardware.backend.value)
    print(json.dumps(found) if as_json else _describe(found))
    if found["kernel_failure"] or found["parity_failure"]:
        sys.exit(1)


def _describe(found: dict[str, Any]) -> str:
    detail = f"driver {found['driver']}" if found["device_type"] == "cuda" else f"threads: {found['threads']}"
    failure = found["parity_failure"]
    missing = (
        "not found; FSLFAST_OFFLINE forbids a download" if found["offline"] else "not found; it will be downloaded"
    )
    sections = {
        "Versions": [", ".join(f"{name} {version}" for name, version in found["versions"].items())],
        "Device": [f"{found['device']}, {detail}; trains in {found['precision']}"],
        "Backend": [f"{found['backend']}: {found['backend_reason']}"],
        "Parity": [f"FAILED: {failure}" if failure else "ok: values and gradients agree with the float64 reference"],
        "Omniglot": [path or f"{part}: {missing}" for part, path in found["omniglot"].items()],
        "Searched": found["data_folders"] + ([] if found["data_variable"] else ["(FSLFAST_DATA is not set)"]),
        "Cache": [found["cache"]],
    }
    return "\n".join(f"{title:<10}" + f"\n{'':<10}".join(lines) for title, lines in sections.items())

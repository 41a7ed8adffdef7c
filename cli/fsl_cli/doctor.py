"""`fslfast doctor`."""

import json
import sys
from typing import Any

from fsl_cli import options


def doctor(hardware: options.Hardware, as_json: options.Json = False) -> None:
    """Show versions, the device, the backend and where data is looked for, and check the backend's results."""
    from fsl_fast._utils.devices import choose_device
    from fsl_fast.bench.diagnosis import diagnose

    diagnosis = diagnose(choose_device(hardware.device), hardware.backend.value)
    print(json.dumps(diagnosis) if as_json else _describe(diagnosis))
    if diagnosis["kernel_failure"] or diagnosis["parity_failure"]:
        sys.exit(1)


def _describe(diagnosis: dict[str, Any]) -> str:
    is_gpu = diagnosis["device_type"] == "cuda"
    detail = f"driver {diagnosis['driver']}" if is_gpu else f"threads: {diagnosis['threads']}"
    failure = diagnosis["parity_failure"]
    download = "FSLFAST_OFFLINE forbids a download" if diagnosis["offline"] else "it will be downloaded"
    searched = list(diagnosis["data_folders"])
    if not diagnosis["data_variable"]:
        searched.append("(FSLFAST_DATA is not set)")
    sections = {
        "Versions": [", ".join(f"{name} {version}" for name, version in diagnosis["versions"].items())],
        "Device": [f"{diagnosis['device']}, {detail}; trains in {diagnosis['precision']}"],
        "Backend": [f"{diagnosis['backend']}: {diagnosis['backend_reason']}"],
        "Parity": [f"FAILED: {failure}" if failure else "ok: values and gradients agree with the float64 reference"],
        "Omniglot": [path or f"{part}: not found; {download}" for part, path in diagnosis["omniglot"].items()],
        "Searched": searched,
        "Cache": [diagnosis["cache"]],
    }
    lines = []
    for title, (first, *others) in sections.items():
        lines.append(f"{title:<10}{first}")
        lines += [f"{'':<10}{line}" for line in others]
    return "\n".join(lines)

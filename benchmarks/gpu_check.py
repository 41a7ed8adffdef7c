"""Checks fslfast on this machine's NVIDIA GPU in about eight minutes, and writes the outcome as one JSON file.

It runs the kernels' tests, a real training and the benchmark tables. Without a GPU it rehearses on tiny sizes.
"""

import argparse
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import asdict
from pathlib import Path
from typing import IO, Any

HERE = Path(__file__).resolve().parent
SOURCES = [str(HERE.parent / folder) for folder in (".", "kernels", "cli")]

# The tests wait for the compiler, which takes one core, and hardly for the GPU. So they are shared among processes.
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
TEST_PROCESSES = min(CORES, 8)
# They need over 200 builds, of about a second each. Some every process needs, and the others are divided.
TEST_SECONDS = 110 + 240 // TEST_PROCESSES

# Each part's seconds by default. What a part leaves over goes to those after it.
BUDGETS = {"tests": TEST_SECONDS, "training": 70, "episode": 45, "large": 50, "million": 20, "memory": 25}
SLOW_BUDGETS = {"episode+slow-peers": 70, "large+slow-peers": 50}
LOG_TAIL = 3000
MIN_ACCURACY = 0.9  # at 5-way 1-shot; far under a sound training's, and far over an untrained network's


def commands(part: str, out: Path, *, rehearse: bool) -> list[list[str]]:
    if part == "tests":
        pytest = ["-m", "pytest", "tests/kernels", "-m", "gpu_check", "-v", "--tb=short", "-p", "no:cacheprovider"]
        return [[*pytest, f"--shard={shard + 1}/{TEST_PROCESSES}"] for shard in range(TEST_PROCESSES)]
    name, _, slow_peers = part.partition("+")
    if part == "training":  # two seeds: the first with cold caches, the second with warm ones
        name, flags = "accuracy", ["--seeds", "2"]
    else:
        flags = ["--targets-only", "--slow-peers", "targets" if slow_peers else "none"]
    return [[str(HERE / "parts.py"), name, str(out), *flags, *["--rehearse"] * rehearse]]


def run(programs: list[list[str]], seconds: float) -> dict[str, Any]:
    """Side by side, each in a process of its own, so that a crash or a hang costs one part. The worst one speaks."""
    paths = os.pathsep.join(filter(None, [*SOURCES, os.environ.get("PYTHONPATH")]))
    environment = os.environ | {"PYTHONPATH": paths, "PYTHONUNBUFFERED": "1"}
    if len(programs) > 1:
        environment["OMP_NUM_THREADS"] = "1"
    started, running = time.monotonic(), []
    with ExitStack() as stack:
        for arguments in programs:
            log = stack.enter_context(tempfile.TemporaryFile("w+", errors="replace"))
            options: dict[str, Any] = {"cwd": HERE.parent, "env": environment, "stdout": log, "stderr": log}
            process = subprocess.Popen([sys.executable, *arguments], start_new_session=True, **options)
            stack.callback(end, process)
            running.append((process, log))
        outcomes = [outcome_of(process, log, started + seconds) for process, log in running]
    status, text = min(outcomes, key=lambda outcome: ["failed", "out of time", "passed"].index(outcome[0]))
    return {"status": status, "seconds": round(time.monotonic() - started, 1), "log": text[-LOG_TAIL:]}


def outcome_of(process: subprocess.Popen, log: IO[str], deadline: float) -> tuple[str, str]:
    try:
        status = "passed" if process.wait(deadline - time.monotonic()) == 0 else "failed"
    except subprocess.TimeoutExpired:
        status = "out of time"
        end(process)
    log.seek(0)
    text = log.read()
    return "failed" if " FAILED " in text else status, text  # pytest may have found a failure before its time ran out


def end(process: subprocess.Popen) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)  # its own group, which holds the compilers that it started
    process.wait()


def faults(rows: list[dict[str, Any]], *, rehearse: bool) -> list[str]:
    """What a part's rows show to be broken, even if its process ended well or was stopped."""
    found = [
        f"{row['impl']} in {row['op']}: {row['note']}"
        for row in rows
        if row.get("kind") == "fslfast" and row["status"] in ("mismatch", "failed")
    ]
    if rehearse:
        return found
    if "triton" not in (rows[0].get("impl"), rows[0].get("backend")):
        found.append("the Triton kernels were not used; 'fslfast doctor' says why")
    accuracies = [row["accuracy"]["5-way 1-shot"] for row in rows if "accuracy" in row]
    return found + [f"a training reached only {accuracy:.1%}" for accuracy in accuracies if accuracy < MIN_ACCURACY]


def check(parts: list[str], out: Path, seconds: float) -> bool:
    deadline = time.monotonic() + seconds
    import torch
    from report import markdown
    from targets import targets

    from fsl_fast._utils.devices import choose_device
    from fsl_fast.bench.machine import describe_machine

    rehearse, budgets = not torch.cuda.is_available(), BUDGETS | SLOW_BUDGETS
    result: dict[str, Any] = {**describe_machine(choose_device()), "rehearsal": rehearse, "parts": {}}
    if rehearse:
        print("PyTorch sees no CUDA GPU. This is a rehearsal on tiny sizes, and its figures mean nothing.")
    for index, part in enumerate(parts):
        allowed = max(0, deadline - time.monotonic()) * budgets[part] / sum(budgets[name] for name in parts[index:])
        with tempfile.TemporaryDirectory() as folder:
            data = Path(folder, "part.json")
            outcome = run(commands(part, data, rehearse=rehearse), allowed)
            if data.exists():
                found = json.loads(data.read_text())
                outcome["targets"] = [asdict(target) | {"verdict": target.verdict} for target in targets(found)]
                outcome |= {"faults": faults(found["rows"], rehearse=rehearse), "rows": found["rows"]}
                if outcome["faults"] or outcome["status"] == "out of time":
                    outcome["status"] = "failed" if outcome["faults"] else "partly done"
                print("" if rehearse else markdown(found) + "\n", end="")
        result["parts"][part] = outcome
        out.write_text(json.dumps(result, indent=1) + "\n")
        print(f"{part}: {outcome['status']} after {outcome['seconds']:.0f} s", file=sys.stderr)
        if outcome["status"] == "failed":
            print(outcome["log"], *outcome.get("faults", []), sep="\n", file=sys.stderr)
    statuses = {part: outcome["status"] for part, outcome in result["parts"].items()}
    print(f"{result['device']}: " + "; ".join(f"{part} {status}" for part, status in statuses.items()))
    print(f"Wrote {out}")
    # The slow peers take what time is left, and say nothing about whether fslfast works.
    return not any(
        status == "failed" or (status == "out of time" and part in BUDGETS) for part, status in statuses.items()
    )


def main() -> None:
    parts, seconds = [*BUDGETS, *SLOW_BUDGETS], sum((BUDGETS | SLOW_BUDGETS).values())
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("gpu_check.json"), help="default: %(default)s")
    parser.add_argument("--part", action="append", choices=parts, help="run only this part; repeatable")
    parser.add_argument("--seconds", type=float, default=seconds, help="for all parts (default here: %(default)s)")
    options = parser.parse_args()
    sys.path[1:1] = SOURCES
    if options.out.is_dir() or not os.access(options.out.parent, os.W_OK):
        parser.error(f"cannot write {options.out}; give --out a file in a folder that exists")
    sys.exit(0 if check(options.part or parts, options.out, options.seconds) else 1)


if __name__ == "__main__":
    main()

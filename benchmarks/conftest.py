import pytest

from fsl_cli.process import tune_process
from fsl_fast._utils.devices import choose_device
from fsl_fast.bench.cases import GROUPS, Case, default_dtype, named_cases
from fsl_fast.bench.contenders import contenders


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--case", action="append", choices=[*GROUPS, "all"], help="named cases to run (default: episode)")
    parser.addoption("--slow-peers", action="store_true", help="add torch.compile and KeOps")


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    tune_process()
    device, groups = choose_device(), metafunc.config.getoption("case") or ["episode"]
    entries = [
        pytest.param(case, contender, graphed, id=f"{_name(case)}-{contender.name}{'-graphed' * graphed}")
        for group in (GROUPS if "all" in groups else groups)
        for case in named_cases(group, default_dtype(device))
        for contender in contenders(case, device, slow_peers=metafunc.config.getoption("slow_peers"))
        for graphed in ([False, True] if device.type == "cuda" and contender.in_pytorch else [False])
    ]
    metafunc.parametrize(("case", "contender", "graphed"), entries)


def _name(case: Case) -> str:
    shape = f"{case.episodes}x{case.queries}x{case.support_size}x{case.dim}-{case.way}way"
    return f"{case.op}-{shape}{'-prepared' * case.prepared}-{case.pass_name}"

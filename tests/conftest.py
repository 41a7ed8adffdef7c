import os
import shutil
import sys
import tempfile
from contextlib import ExitStack, nullcontext
from importlib.util import find_spec

import pytest
import torch

# Triton reads this when it is first imported. Without a GPU, the real kernel source then runs on CPU tensors.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"

IS_FIREFOX = os.environ.get("FSLFAST_TEST_BROWSER") == "firefox"


def pytest_addoption(parser, pluginmanager):
    parser.addoption("--simulated-gpu", action="store_true", help="run on the GPU of tests/simulated_gpu.py")
    parser.addoption("--simulated-auto", choices=["blocked", "triton"], default="blocked", help="its 'auto' backend")
    parser.addoption("--shard", default="1/1", metavar="K/N", help="run every Nth test, starting with the Kth")
    # `pytest_configure` would be too late: the conftest of a folder that is named looks for a GPU before then.
    config = pluginmanager.get_plugin("pytestconfig")
    options = parser.parse_known_args(config.invocation_params.args)
    if options.simulated_gpu:
        if torch.cuda.is_available():
            raise pytest.UsageError("--simulated-gpu needs the real one hidden: set CUDA_VISIBLE_DEVICES to nothing.")
        from tests.simulated_gpu import simulated_gpu  # it imports Triton, and so waits for the variable above

        stack = ExitStack()
        config.add_cleanup(stack.close)
        stack.enter_context(simulated_gpu(options.simulated_auto))


def pytest_configure(config):
    cache = tempfile.mkdtemp(prefix="fslfast-tests-")
    os.environ["XDG_CACHE_HOME"] = cache
    config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))


@pytest.hookimpl(trylast=True)  # after -m and -k have chosen
def pytest_collection_modifyitems(config, items):
    shard, shards = map(int, config.getoption("--shard").split("/"))
    items[:] = items[shard - 1 :: shards]


@pytest.fixture(scope="session", autouse=True)
def first_use_of_the_gpu():
    """Its check runs once a process, and must not run under a test that has patched the tiles or the launches."""
    if torch.cuda.is_available():
        from fsl_kernels import dispatch

        dispatch.resolve("auto", torch.device("cuda", torch.cuda.current_device()))


@pytest.fixture(scope="session", autouse=True)
def quick_interpreter():
    """The interpreter patches Triton's language again at each call inside a kernel, which is half of its time."""
    if torch.cuda.is_available() or not find_spec("triton"):
        yield
        return
    from triton.runtime import interpreter

    launch, patch_language, patched = interpreter.GridExecutor.__call__, interpreter._patch_lang, set()

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    def patch_once(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            return patch_language(function)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
        patch.setattr(interpreter, "_patch_lang", patch_once)
        yield


@pytest.fixture(autouse=True)
def fresh_plans():
    """A plan remembers the tiles and the GPU that it was made with, and tests patch both."""
    if plans := sys.modules.get("fsl_kernels.fused.plans"):
        plans.forget()
        plans.tunings.forget()


@pytest.fixture
def gpu():
    """The real GPU if there is one, and otherwise a simulated one on which the kernels are interpreted."""
    from tests.simulated_gpu import simulated_gpu

    with nullcontext(torch.device("cuda", 0)) if torch.cuda.is_available() else simulated_gpu() as device:
        yield device


def _simulated(auto):
    from tests.simulated_gpu import simulated_gpu

    if torch.cuda.is_available():
        pytest.skip("a GPU is in use already")
    with simulated_gpu(auto) as device:
        yield device


@pytest.fixture
def simulated():
    """For what only the simulated GPU can show or survive."""
    yield from _simulated("triton")


@pytest.fixture
def quick_gpu():
    """The simulated GPU with the blocked backend, for whole jobs, on which Triton's interpreter is too slow."""
    yield from _simulated("blocked")


@pytest.fixture
def transformer(tmp_path):
    """A tiny ViT classifier in a folder. Like the published ones, it has no pooler."""
    import transformers

    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 8}
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        network = transformers.ViTForImageClassification(transformers.ViTConfig(image_size=16, patch_size=8, **sizes))
    network.save_pretrained(tmp_path / "vit")
    transformers.ViTImageProcessor(size={"height": 16, "width": 16}).save_pretrained(tmp_path / "vit")
    return network.eval(), tmp_path / "vit"


@pytest.fixture
def dinov2(tmp_path):
    """The name of a tiny DINOv2 in a folder, and the network as transformers has it."""
    import transformers

    sizes = {"hidden_size": 32, "num_hidden_layers": 4, "num_attention_heads": 2, "image_size": 40, "patch_size": 4}
    with torch.random.fork_rng([]), torch.no_grad():
        torch.manual_seed(0)
        network = transformers.Dinov2Model(transformers.Dinov2Config(**sizes))
        for weight in network.parameters():  # or norms, scales and biases would all be alike
            weight += 0.1 * torch.randn_like(weight)
    network.save_pretrained(tmp_path / "dinov2")
    steps = {"size": {"shortest_edge": 18}, "crop_size": {"height": 16, "width": 16}}
    transformers.BitImageProcessor(**steps).save_pretrained(tmp_path / "dinov2")
    return f"hf:{tmp_path / 'dinov2'}", network.eval()


@pytest.fixture(scope="module")
def browser():
    """Chromium, or Firefox if FSLFAST_TEST_BROWSER says so, as `make test-firefox` does."""
    from playwright.sync_api import sync_playwright

    names = ("firefox", "firefox-esr") if IS_FIREFOX else ("chromium", "chromium-browser", "google-chrome")
    program = next(filter(None, map(shutil.which, names)), None)
    if program is None:
        assert not IS_FIREFOX, "Firefox is not on the PATH"
        pytest.skip("needs Chromium on the PATH")
    with sync_playwright() as playwright:
        if IS_FIREFOX:
            yield playwright.firefox.launch(channel="moz-firefox", executable_path=program)
        else:
            rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
            yield playwright.chromium.launch(executable_path=program, args=[rules])

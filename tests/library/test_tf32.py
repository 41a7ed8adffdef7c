"""Where float32 is promised, cuDNN must not round to TF32; and the process's switches end as they began."""

import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch
from torch import nn

from fsl_fast import FewShotClassifier, evaluate, train
from fsl_fast._utils.devices import without_tf32
from tests.cli.processes import environment
from tests.library.parts import blobs, write_look_alikes

GPU = torch.device("cuda", 0)


def uses_tf32():
    return tuple(
        operation.fp32_precision == "tf32" for operation in (torch.backends.cudnn.conv, torch.backends.cudnn.rnn)
    )


def test_every_pass_of_a_network_on_a_gpu_is_exact(gpu, tmp_path):
    seen, before = set(), uses_tf32()

    class Network(nn.Module):
        def __init__(self, channels):
            super().__init__()
            self.convolution = nn.Conv2d(channels, 1, 4, stride=4)

        def forward(self, images):
            with torch.backends.cudnn.flags(enabled=False):  # which reads the older switch
                maps = self.convolution(images)
            if images.is_cuda:
                seen.add(("forward", *uses_tf32()))
            if maps.requires_grad:
                maps.register_hook(lambda _: seen.add(("backward", *uses_tf32())))
            return maps

    settings = {"way": 2, "query": 1, "backend": "blocked"}
    model = train("proto", blobs(), backbone=Network(1), episodes=2, precision="float32", **settings)
    evaluate(model, blobs(), episodes=1, **settings)
    evaluate(model, blobs(), episodes=1, finetune=True, finetune_steps=1, **settings)
    photos = write_look_alikes(tmp_path, "ab", range(2))
    tuned = FewShotClassifier(backbone=Network(3), image_size=8, finetune=True, finetune_steps=1, backend="blocked")
    tuned.fit(photos).predict(photos / "a")
    assert seen == {("forward", False, False), ("backward", False, False)}
    assert uses_tf32() == before == (True, True)


def test_the_last_of_overlapping_threads_resets_the_switches():
    first, second = ExitStack(), ExitStack()
    first.enter_context(without_tf32(GPU))
    with second:
        second.enter_context(without_tf32(GPU))
        first.close()
        assert uses_tf32() == (False, False)
    assert uses_tf32() == (True, True)


# Setting these cannot be undone, so each is tried in a fork of a fresh process.
SWITCHES = """
import os, sys, traceback
import torch
from torch import backends
from fsl_fast._utils.devices import without_tf32

def read():
    try:
        older = backends.cudnn.allow_tf32
    except RuntimeError:
        older = None
    owners = backends.cudnn.conv, backends.cudnn.rnn, backends.cudnn, backends.cuda.matmul
    return [*(owner.fp32_precision for owner in owners), older]

def check(setting):
    exec(setting)
    before = read()
    with without_tf32(torch.device("cuda")):
        assert ("tf32" in read()[:2]) == (backends.cuda.matmul.fp32_precision == "tf32"), read()
        assert before[-1] is None or read()[-1] is not None, "the older switch can no longer be read"
    assert read() == before, (read(), before)

for setting in sys.argv[1:]:
    if not os.fork():
        try:
            check(setting)
            print(setting, flush=True)
        except BaseException:
            traceback.print_exc()
        os._exit(0)
    os.wait()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it forks")
def test_whatever_the_user_has_set_is_as_it_was_afterwards():
    settings = [
        "pass",
        "backends.cudnn.allow_tf32 = False",
        "backends.cudnn.allow_tf32 = True",
        "backends.cudnn.conv.fp32_precision = 'ieee'",
        "backends.cudnn.fp32_precision = 'tf32'; backends.cuda.matmul.fp32_precision = 'ieee'",
        "backends.fp32_precision = 'tf32'; backends.cuda.matmul.fp32_precision = 'ieee'",
        "backends.fp32_precision = 'ieee'",
        "backends.cuda.matmul.fp32_precision = 'tf32'",
        "torch.set_float32_matmul_precision('high')",
    ]
    done = subprocess.run(
        [sys.executable, "-c", SWITCHES, *settings], env=environment(), capture_output=True, text=True
    )
    assert done.stdout.splitlines() == settings, done.stderr

import os
import shutil
import tempfile

import torch

# Triton reads this when it is first imported. Without a card, the real kernel source then runs on CPU tensors.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_configure(config):
    cache = tempfile.mkdtemp(prefix="fslfast-tests-")
    os.environ["XDG_CACHE_HOME"] = cache
    config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))

import os
import shutil
import tempfile

import pytest
import torch

# Triton reads this when it is first imported. Without a card, the real kernel source then runs on CPU tensors.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_configure(config):
    cache = tempfile.mkdtemp(prefix="fslfast-tests-")
    os.environ["XDG_CACHE_HOME"] = cache
    config.add_cleanup(lambda: shutil.rmtree(cache, ignore_errors=True))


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

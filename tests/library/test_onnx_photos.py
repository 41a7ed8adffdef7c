"""The front of a graph gives the very pixels that the encoder gets from Pillow."""

from functools import partial

import numpy as np
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper
from PIL import Image

from fsl_fast.classifier.onnx_graph import OPSET
from fsl_fast.classifier.onnx_nodes import Nodes, Value
from fsl_fast.classifier.onnx_photos import as_squares, as_tiles
from fsl_fast.classifier.onnx_resizing import INTERPOLATIONS
from fsl_fast.encoders.backbones.plain import Pixels
from fsl_fast.encoders.tiles import TiledNetwork
from fsl_fast.io.decoding import Decoding
from fsl_fast.io.image_files import ImageFile
from fsl_fast.io.load_options import ValueMapping

SHAPES = [(1, 1), (2, 3), (12, 12), (24, 24), (37, 100), (100, 37), (9, 16), (240, 320), (3, 401), (299, 3), (700, 3)]
SHAPES += [tuple(shape) for shape in np.random.default_rng(0).integers(1, 120, (20, 2))]


def front(write):
    nodes = Nodes("front")
    nodes.name(write(Value(nodes, "images")), "result")
    images = helper.make_tensor_value_info("images", TensorProto.UINT8, ["batch", "height", "width", 3])
    result = helper.make_tensor_value_info("result", TensorProto.FLOAT, None)
    graph = helper.make_graph(nodes.written, "front", [images], [result])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", OPSET)], ir_version=10)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return lambda photos: (session.run(None, {"images": photos})[0] * 255).round()


def noise(shape):
    return np.random.default_rng(shape).integers(256, size=(2, *shape, 3), dtype=np.uint8)


def assert_as_decoded(decoding, batches):
    run = front(partial(as_squares, decoding=decoding))
    for photos in batches:
        expected = [decoding.read(ImageFile.in_memory("photo", photo))[0] for photo in map(Image.fromarray, photos)]
        np.testing.assert_array_equal(run(photos), expected, err_msg=str(photos.shape))


@pytest.mark.parametrize("interpolation", INTERPOLATIONS)
@pytest.mark.parametrize("fit", ["crop", "pad", "squash"])
def test_every_fit_and_filter(fit, interpolation):
    assert_as_decoded(Decoding(12, fit=fit, crop=1.0, interpolation=interpolation), map(noise, SHAPES))


@pytest.mark.parametrize(
    "settings",
    [
        {"fit": "crop", "crop": 0.875},
        {"fit": "crop", "crop": 0.8, "floor": True},
        {"fit": "squash", "crop": 0.8},
        {"fit": "crop", "crop": 1.3, "floor": True},
        {"channels": 1},
        {"channels": 1, "ink": True, "fit": "pad"},
        {"ink": True},
        {"value_mapping": ValueMapping(bands=(3, 1, 2))},
        {"value_mapping": ValueMapping(bands=(2,)), "channels": 1},
    ],
    ids=str,
)
def test_margins_grey_ink_and_bands(settings):
    assert_as_decoded(Decoding(12, **settings), map(noise, SHAPES))


def test_a_page_that_is_half_light_goes_by_its_median():
    halves = np.array([(0, 255), (0, 254), (127, 128), (126, 128)], dtype=np.uint8)
    assert_as_decoded(Decoding(4, channels=1, ink=True), [np.tile(halves[:, None, :, None], (1, 4, 1, 3))])


@pytest.mark.parametrize("side", [26, 70])
def test_the_tiles_follow_the_photos_shape(side):
    network = TiledNetwork(Pixels([]), (3, 26, 26), side, torch.device("cpu"))
    decoding = Decoding(network.side, fit="squash", interpolation="bicubic")
    run = front(partial(as_tiles, decoding=decoding, network=network))
    for shape in SHAPES:
        photos = noise(shape)
        whole = np.stack([decoding.stretched(Image.fromarray(photo), *network.shape_for(*shape)) for photo in photos])
        np.testing.assert_array_equal(run(photos), network.cut(torch.tensor(whole)), err_msg=str(shape))

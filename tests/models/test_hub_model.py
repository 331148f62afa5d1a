"""A model by its name on the real hub."""

import numpy as np
import onnxruntime
from huggingface_hub import hf_hub_download

import tilework as tw
import zoo


def test_minilm_by_its_name():
    feeds = zoo.tokens(2, 16)
    (found,) = tw.compile("hf://Xenova/all-MiniLM-L6-v2/onnx/model.onnx").run(feeds).values()
    peer = onnxruntime.InferenceSession(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"))
    np.testing.assert_allclose(found, peer.run(None, feeds)[0], atol=1e-4)

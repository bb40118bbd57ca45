import base64

import numpy as np
import pytest
from tritonclient.http import InferenceServerClient, InferenceServerException, InferInput, InferRequestedOutput

INFER_PATH = "/v2/models/rcmodel/infer"


@pytest.fixture
def triton(client):
    with InferenceServerClient(client.url.removeprefix("http://")) as triton_client:
        yield triton_client


def test_triton_client_reads_health_and_metadata(triton):
    assert triton.is_server_live() and triton.is_server_ready()
    assert triton.is_model_ready("rcmodel") and triton.is_model_ready("rcmodel", "0")
    assert not triton.is_model_ready("other") and not triton.is_model_ready("rcmodel", "1")
    assert set(triton.get_server_metadata()) == {"name", "version", "extensions"}
    assert triton.get_model_metadata("rcmodel")["inputs"] == [{"name": "image", "datatype": "BYTES", "shape": [-1]}]
    with pytest.raises(InferenceServerException, match="must be 'rcmodel'"):
        triton.get_model_metadata("other")


@pytest.mark.parametrize("is_binary", [True, False])
@pytest.mark.parametrize("datatype", ["BYTES", "UINT8", "FP32"])
def test_triton_client_gets_the_answers_of_predict(client, triton, digits, digit_files, datatype, is_binary):
    contents, pixels = [content for content, _ in digit_files[-5:]], digits[0][-5:].numpy()
    files = np.array(contents if is_binary else list(map(base64.b64encode, contents)), object)
    values = {"BYTES": files, "UINT8": pixels, "FP32": pixels / np.float32(255)}[datatype]
    tensor = InferInput("image", list(values.shape), datatype).set_data_from_numpy(values, is_binary)
    outputs = None if is_binary else [InferRequestedOutput(name, False) for name in ("label", "confidence")]
    result, expected = triton.infer("rcmodel", [tensor], "0", outputs, "r1"), client.predict_files(contents)
    labels = [label.decode() if is_binary else label for label in result.as_numpy("label")]
    assert labels == [row["label"] or "" for row in expected]
    assert result.as_numpy("confidence") == pytest.approx([row["confidence"] for row in expected], abs=1e-3)
    response = result.get_response()
    assert (response["id"], response["model_name"], response["model_version"]) == ("r1", "rcmodel", "0")


@pytest.mark.parametrize(
    ("tensor", "expected_cause"),
    [
        ({"datatype": "BYTES", "shape": [1], "data": ["*"]}, "base64"),
        ({"datatype": "BYTES", "shape": [1]}, "base64"),
        ({"datatype": "BYTES", "shape": [2], "data": ["AAAA"]}, "requires 2"),
        ({"datatype": "BYTES", "shape": [1], "data": ["AAAA"]}, "not an image"),
        ({"datatype": "BYTES", "shape": [1], "parameters": {"binary_data_size": 8}}, "0 bytes follow"),
        ({"datatype": "UINT8", "shape": [1, 1, 1, 2], "data": [0, 256]}, "[0, 255]"),
        ({"datatype": "UINT8", "shape": [1, 1, 1, 2], "data": [0]}, "does not match shape"),
        ({"datatype": "UINT8", "shape": [10**9, 1, 1, 1], "data": [0]}, "at most 1000"),
        ({"datatype": "FP32", "shape": [1, 1, 1, 2], "data": [-2.1, 2.6]}, "normalis"),
        ({"datatype": "FP32", "shape": [2], "data": [0, 1]}, "[B, C, H, W]"),
        ({"datatype": "INT64", "shape": [1], "data": [0]}, "datatype"),
    ],
)
def test_invalid_tensor_gets_400_with_cause(client, tensor, expected_cause):
    response = client.post(INFER_PATH, json={"inputs": [{"name": "image", **tensor}]})
    assert response.status_code == 400
    assert expected_cause in response.json()["error"]

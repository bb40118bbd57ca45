import json

import torch
from safetensors.torch import load_file, save

from rcmodel.io.tensor_file import read_tensors, write_tensors


def test_file_has_the_layout_of_the_safetensors_library(tmp_path):
    dtypes = torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.int64
    shapes = (), (0, 2), (3,), (2, 3)
    tensors = {f"é {dtype} {shape}": (9 * torch.rand(shape)).to(dtype) for dtype in dtypes for shape in shapes}
    write_tensors(path := tmp_path / "file.safetensors", "test", tensors | {"strided": torch.eye(3)[:, 0]}, {"a": "é"})
    loaded = load_file(path)
    assert loaded.pop("strided").tolist() == [1, 0, 0] and save(loaded) == save(tensors)
    assert read_tensors(path, "test")[1] == {"a": "é"}
    header_size = int.from_bytes((content := path.read_bytes())[:8], "little")
    header = json.loads(content[8 : 8 + header_size])
    assert all((header_size + header[name]["data_offsets"][0]) % t.itemsize == 0 for name, t in tensors.items())

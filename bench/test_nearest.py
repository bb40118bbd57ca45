"""`nearest_prototype` against chunked `torch.cdist` with `min`, and against a flat FAISS index."""

import pytest
import torch

import rckernels

SHAPES = [(64, 64, 10), (512, 128, 1000), (1024, 384, 12000), (4096, 384, 50000)]
CHUNK_DISTANCES = {"cpu": 2**22, "cuda": 2**28}


def search_with_cdist(z, prototypes):
    chunks = z.split(max(256, CHUNK_DISTANCES[z.device.type] // len(prototypes)))
    results = [torch.cdist(chunk, prototypes).min(1) for chunk in chunks]
    return results[0].indices if len(results) == 1 else torch.cat([result.indices for result in results])


@pytest.mark.parametrize("implementation", ["ours", "torch.cdist", "FAISS flat"])
@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_nearest_prototype(compare_timing, device, shape, implementation):
    row_count, width, class_count = shape
    generator = torch.Generator().manual_seed(0)
    z, prototypes = (torch.randn(count, width, generator=generator).to(device) for count in (row_count, class_count))
    if implementation == "FAISS flat":
        if device != "cpu":
            pytest.skip("faiss-cpu has no GPU index")
        index = pytest.importorskip("faiss").IndexFlatL2(width)
        index.add(prototypes.numpy())
    search = {
        "ours": lambda: rckernels.nearest_prototype(z, prototypes)[1].cpu(),
        "torch.cdist": lambda: search_with_cdist(z, prototypes).cpu(),
        "FAISS flat": lambda: index.search(z.numpy(), 1)[1],
    }[implementation]
    target, rounds = None if implementation == "ours" else 2, 3 if class_count > 10_000 else None
    indices = compare_timing(
        f"nearest prototype {shape}, {device}", implementation, search, target=target, rounds=rounds
    )
    expected = torch.cdist(z[:64].double(), prototypes.double()).argmin(1)
    assert indices[:64].flatten().tolist() == expected.tolist()

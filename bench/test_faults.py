"""Injection against MRFI, pytorchfi and NumPy, and campaigns against running the whole model.

Each injector targets the same tensors, those named `weight`, and is set up outside the timing.
"""

import copy
import itertools

import numpy as np
import pytest
import timm
import torch

from rcmodel.faults import BitFlips, FaultRate, Injector, campaign, inject

MODELS = {"ResNet-50": "resnet50", "ViT-S/16": "vit_small_patch16_224"}
LARGE_FLIP_COUNT = 75_000
FAULTS = {"1 flip": BitFlips(1), "30% of tensors": FaultRate(0.3), "75,000 flips": BitFlips(LARGE_FLIP_COUNT)}
TRIALS = 100
CAMPAIGN_TARGETS = {"ResNet-50": 2, "ViT-S/16": 1.7}


@pytest.fixture(scope="module", params=MODELS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def model(name):
    torch.manual_seed(0)
    # By default timm starts each residual branch at zero, which would mask nearly every fault.
    options = {"zero_init_last": False} if name == "ResNet-50" else {}
    return timm.create_model(MODELS[name], **options).eval().requires_grad_(False)


def get_weighted_layers(model):
    return {name: layer for name, layer in model.named_modules() if hasattr(layer, "weight")}


def sample_flip_counts(layers, fault, rng):
    """Return the flip count of each layer."""
    sizes = np.array([layer.weight.numel() for layer in layers])
    if isinstance(fault, BitFlips):
        return rng.multinomial(fault.count, sizes / sizes.sum())
    return (rng.permutation(len(sizes)) < round(fault.rate * len(sizes))).astype(int)


@pytest.mark.parametrize("work", FAULTS)
class TestInjectAndUndo:
    @pytest.fixture
    def run(self, compare_timing, name, work):
        return lambda *arguments, **options: compare_timing(f"{name}: inject and undo {work}", *arguments, **options)

    def test_ours(self, run, model, work):
        injector, seeds = Injector(model, include="*.weight"), itertools.count()
        run("ours", lambda: injector.inject(FAULTS[work], next(seeds)).undo())

    def test_ours_in_one_line(self, run, model, work):
        run("ours, with no Injector", lambda: inject(model, FAULTS[work], include="*.weight").undo())

    def test_mrfi(self, run, model, work):
        """MRFI injects from a hook during the forward pass. Calling the hook's body excludes that pass.

        One call restores a tensor from MRFI's copy and injects into it again, so it counts as both steps.
        """
        mrfi = pytest.importorskip("mrfi.mrfi")
        if torch.cuda.is_available():
            pytest.skip("MRFI draws its positions on a GPU if it sees one; set CUDA_VISIBLE_DEVICES=")
        model_copy = copy.deepcopy(model)
        settings = {
            "type": "weight",
            "selector": {"method": "RandomPositionByNumber", "n": 1},
            "error_mode": {"method": "FloatRandomBitFlip"},
            "module_fullname": list(get_weighted_layers(model_copy)),
        }
        mrfi.MRFI(model_copy, mrfi.EasyConfig({"faultinject": [settings]}))
        layers = list(get_weighted_layers(model_copy).values())
        sites = [(layer.FI_config.weights[0], layer.weight) for layer in layers]
        for site in sites:
            mrfi._FI_weight(*site)
        rng = np.random.default_rng(0)
        flip_counts = [sample_flip_counts(layers, FAULTS[work], rng) for _ in range(200)]
        flip_counts = itertools.cycle(
            [[(*sites[i], int(counts[i])) for i in counts.nonzero()[0]] for counts in flip_counts]
        )

        def inject_fault():
            for config, weight, count in next(flip_counts):
                config.selector.args.raw_dict["n"] = count
                mrfi._FI_weight(config, weight)

        run("MRFI", inject_fault, target=10)
        assert any(not torch.equal(config.weight_copy, weight) for config, weight in sites)

    def test_pytorchfi(self, run, model, work):
        """It injects into a copy of the model, so nothing is undone. Indices and values are precomputed."""
        core = pytest.importorskip("pytorchfi.core")
        layers = list(get_weighted_layers(model).values())
        injector = core.fault_injection(model, 1, layer_types=list({type(layer) for layer in layers}), use_cuda=False)
        rng = np.random.default_rng(0)
        arguments = {key: [] for key in ("layer_num", "k", "dim1", "dim2", "dim3", "value")}
        for layer_index, count in enumerate(sample_flip_counts(layers, FAULTS[work], rng)):
            weight = layers[layer_index].weight.numpy()
            element_indices = np.unravel_index(rng.integers(weight.size, size=count), weight.shape)
            values = (
                weight[element_indices].view(np.uint32) ^ 1 << rng.integers(32, size=count, dtype=np.uint32)
            ).view("f4")
            indices = [axis.tolist() for axis in element_indices] + [[None] * count] * (4 - weight.ndim)
            for column, new_values in zip(
                arguments.values(), [[layer_index] * count, *indices, values.tolist()], strict=True
            ):
                column += new_values
        rounds = 1 if len(arguments["k"]) == LARGE_FLIP_COUNT else 3
        faulty = run("pytorchfi", lambda: injector.declare_weight_fi(**arguments), target=10, rounds=rounds, warmup=0)
        assert not all(map(torch.equal, faulty.parameters(), model.parameters()))


def test_numpy_xor(compare_timing, name, model):
    words = [layer.weight.numpy().reshape(-1).view(np.uint32) for layer in get_weighted_layers(model).values()]
    starts = np.cumsum([0, *map(len, words)])
    rng = np.random.default_rng(0)

    def inject_fault():
        bits = rng.choice(32 * starts[-1], LARGE_FLIP_COUNT, replace=False, shuffle=False)
        bits.sort()
        # Merging the masks of each word allows plain indexing, which is several times faster than `ufunc.at`.
        element_indices = bits >> 5
        first_indices = np.flatnonzero(np.diff(element_indices, prepend=-1))
        element_indices, masks = (
            element_indices[first_indices],
            np.bitwise_xor.reduceat(1 << (bits & 31).astype(np.uint32), first_indices),
        )
        boundaries = element_indices.searchsorted(starts).tolist()
        parts = [
            (array, element_indices[a:b] - start, masks[a:b])
            for array, start, a, b in zip(words, starts, boundaries, boundaries[1:], strict=False)
            if a < b
        ]
        for _ in ("inject", "undo"):
            for array, index, mask in parts:
                array[index] ^= mask
        return masks

    masks = compare_timing(f"{name}: inject and undo 75,000 flips", "NumPy XOR", inject_fault, target=2)
    assert np.bitwise_count(masks).sum() == LARGE_FLIP_COUNT


@pytest.fixture(scope="module")
def outcomes():
    return {}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("implementation", ["ours", "whole model"])
def test_campaign(compare_timing, name, model, implementation, device, outcomes):
    """The cached time includes tracing. Both runs read each trial's outcome, which synchronises a GPU."""
    model = model if device == "cpu" else copy.deepcopy(model).to(device)
    images = torch.rand(1 if device == "cpu" else 32, 3, 224, 224, generator=torch.Generator().manual_seed(0))
    images = images.to(device)
    model(images)

    def run_cached_campaign():
        result = campaign(model, images, BitFlips(1), trials=TRIALS, seed=0)
        assert result.ran_whole is None
        return [(trial.masked, trial.non_finite) for trial in result.trials]

    @torch.inference_mode()
    def run_uncached_campaign():
        injector, clean, trial_outcomes = Injector(model), model(images).argmax(1), []
        for seed in np.random.default_rng(0).integers(2**53, size=TRIALS).tolist():
            with injector.inject(BitFlips(1), seed):
                scores = model(images)
            finite = scores.isfinite().all(1)
            trial_outcomes.append((int((finite & (scores.argmax(1) == clean)).sum()), int((~finite).sum())))
        return trial_outcomes

    work = f"{name}: {TRIALS} single flips, batch of {len(images)}, {device}"
    function = run_cached_campaign if implementation == "ours" else run_uncached_campaign
    trial_outcomes = compare_timing(work, implementation, function, target=CAMPAIGN_TARGETS[name], rounds=1, warmup=0)
    assert trial_outcomes == outcomes.setdefault(work, trial_outcomes)

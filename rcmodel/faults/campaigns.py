"""Fault injection campaigns: many trials of one fault model on a model and data."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack
from itertools import chain
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, Dataset

from rcmodel.errors import InputError, check_count
from rcmodel.eval_mode import evaluating
from rcmodel.faults.bit_layout import Bits, bit_fields, parse_bits
from rcmodel.faults.fault_models import BitFlips, Fault, check_fault, resolve_seed
from rcmodel.faults.injection import Injection, Injector, check_model
from rcmodel.faults.name_patterns import Patterns, match_names
from rcmodel.faults.outcomes import CampaignResult, Outcomes, Trial, count_outcomes
from rcmodel.faults.runner import BatchRunner
from rcmodel.faults.transient import OutputInjection, inject_output
from rcmodel.faults.worst_bit_search import WorstBits

Data = Tensor | Dataset | Iterable[Any]
_ONE_FLIP = BitFlips(1)


def campaign(
    model: nn.Module,
    data: Data,
    fault: Fault = _ONE_FLIP,
    *,
    trials: int = 1000,
    seed: int | None = None,
    include: Patterns = None,
    exclude: Patterns = None,
    bits: Bits = None,
    buffers: bool = True,
    outputs: Patterns = None,
    batch_size: int = 32,
    confidence: float = 0.95,
    cache_bytes: int = 2**30,
) -> CampaignResult:
    """Draw `trials` faults, run every image under each, and compare the answers with the fault-free ones.

    `data` is a tensor of images or a Dataset, split into batches of `batch_size`, or an iterable of batches, which is
    read once; labels are ignored. The filters are those of `Injector`. With `outputs`, each trial corrupts the output
    of one of those layers instead of the weights. Layers that a fault cannot affect are not recomputed, using a cache
    of at most `cache_bytes`; 0 runs the whole model, with the same outcomes.
    """
    check_model(model)
    check_fault(fault)
    check_count("trials", trials)
    check_count("batch_size", batch_size)
    check_count("cache_bytes", cache_bytes, 0)
    if not 0 < confidence < 1:
        raise InputError(f"confidence must be in (0, 1), such as 0.95, got {confidence!r}")
    if isinstance(fault, WorstBits):
        raise InputError("WorstBits finds the same bits in every trial; pass it to inject(), not to campaign()")
    if outputs is not None and (include is not None or exclude is not None or not buffers):
        raise InputError("include, exclude and buffers select weights, so they cannot be combined with outputs")
    seed = resolve_seed(seed)
    seeds = np.random.default_rng(seed).integers(2**53, size=trials).tolist()

    locations: list[Any] = []
    counts = np.zeros((trials, 4), dtype=np.int64)
    ran_whole = None
    with evaluating(model), torch.inference_mode(False), torch.no_grad():
        batches = _iterate_batches(data, batch_size, model)
        if (first_batch := next(batches, None)) is None:
            raise InputError("data holds no image")
        inject_fault: Callable[[int], Injection | OutputInjection]
        if outputs is None:
            injector = Injector(model, include=include, exclude=exclude, bits=bits, buffers=buffers)
            inject_fault = lambda seed: injector.inject(fault, seed)  # noqa: E731
        else:
            layers, bits = _find_called_layers(model, outputs, first_batch), parse_bits(bits)
            inject_fault = lambda seed: inject_output(  # noqa: E731
                model, layers[seed % len(layers)], fault, seed, bits=bits, each_image=True
            )
        # With batches in the outer loop, one batch's activations are cached at a time and `data` is read once.
        for images in chain([first_batch], batches):
            with ExitStack() as stack:
                runner = BatchRunner(model, images, cache_bytes, stack)
                for trial, trial_seed in enumerate(seeds):
                    with inject_fault(trial_seed) as record:
                        logits = runner.run(record.tensors if isinstance(record, Injection) else [record.layer])
                        counts[trial] += count_outcomes(logits, runner.clean_logits)
                    runner.restore_state()
                    if len(locations) == trial:
                        locations.append(_describe_flips(record))
            ran_whole = ran_whole or runner.ran_whole
            del runner

    results = [
        Trial(trial_seed, *location, *row)
        for trial_seed, location, row in zip(seeds, locations, counts.tolist(), strict=True)
    ]
    layer_indices = {name: i for i, (name, _) in enumerate(model.named_modules(remove_duplicate=False))}
    by_layer = _summarise_groups(results, lambda trial: trial.layers, confidence)
    return CampaignResult(
        overall=Outcomes.from_trials(results, confidence),
        by_layer={layer: by_layer[layer] for layer in sorted(by_layer, key=layer_indices.__getitem__)},
        by_bit=_summarise_groups(results, lambda trial: trial.bits, confidence),
        by_field=_summarise_groups(results, lambda trial: trial.fields, confidence),
        trials=results,
        images=int(counts[0].sum()),
        confidence=confidence,
        seed=seed,
        ran_whole=ran_whole,
    )


def _iterate_batches(data: Data, batch_size: int, model: nn.Module) -> Iterator[Tensor]:
    if isinstance(data, tuple | list) and len(data) == 2 and isinstance(data[1], Tensor) and data[1].ndim == 1:
        data = data[0]  # images and their labels
    if isinstance(data, Tensor):
        data = data.split(batch_size) if data.ndim else [data]
    elif isinstance(data, Dataset):
        data = DataLoader(data, batch_size, generator=torch.Generator())
    weight = next(chain(model.parameters(), model.buffers()), None)
    for batch in data if isinstance(data, Iterable) else [data]:
        images = batch[0] if isinstance(batch, tuple | list) and batch else batch
        if not isinstance(images, Tensor) or not images.ndim:
            raise InputError(
                f"got a batch of type {type(images).__name__}; pass a tensor of images, a Dataset, "
                "or an iterable of batches, each a tensor or (images, labels)"
            )
        if len(images):
            yield images if weight is None else images.to(weight.device)


def _find_called_layers(model: nn.Module, patterns: Any, images: Tensor) -> list[str]:
    """Return the matching layers that run on `images`. Only a glob pattern may match other layers."""
    modules = dict(model.named_modules())
    patterns = list(patterns) if isinstance(patterns, Iterable) and not isinstance(patterns, str) else [patterns]
    matched_names = match_names([name for name in modules if name], patterns, "outputs", match_descendants=False)
    called_ids = set()
    with ExitStack() as hooks:
        for name in matched_names:
            hooks.enter_context(modules[name].register_forward_hook(lambda module, *_: called_ids.add(id(module))))
        model(images.clone())
    uncalled_names = sorted(name for name in matched_names if id(modules[name]) not in called_ids)
    if invalid_names := [name for name in uncalled_names if name in patterns or not called_ids]:
        raise InputError(f"the model never calls the layers {invalid_names}; remove them from outputs")
    return [name for name, module in modules.items() if id(module) in called_ids]


def _describe_flips(
    record: Injection | OutputInjection,
) -> tuple[int, tuple[str, ...], tuple[int, ...], tuple[str, ...]]:
    """Return the flip count of `record`, and the layers, bit positions and fields of its flips."""
    if isinstance(record, Injection):
        flip_sets, layers = [record.flips], [name.rpartition(".")[0] for name in record.tensors]
    else:
        flip_sets, layers = record.calls, [record.layer]
    flipped = set()
    for flips in flip_sets:
        tensor_indices, _, positions = flips.compute_coordinates()
        for tensor_index, bit in (divmod(code, 128) for code in np.unique(128 * tensor_indices + positions).tolist()):
            flipped.add((bit, bit_fields(flips.specs[tensor_index].dtype)[bit]))
    bits, fields = (tuple(sorted({pair[i] for pair in flipped})) for i in (0, 1))
    return len(record), tuple(dict.fromkeys(layers)), bits, fields


def _summarise_groups[Key: (int, str)](
    trials: list[Trial], get_keys: Callable[[Trial], Iterable[Key]], confidence: float
) -> dict[Key, Outcomes]:
    groups = defaultdict(list)
    for trial in trials:
        for key in get_keys(trial):
            groups[key].append(trial)
    return {key: Outcomes.from_trials(groups[key], confidence) for key in sorted(groups)}

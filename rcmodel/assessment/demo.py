"""A short demonstration on scikit-learn's handwritten digits, which needs no network."""

import copy
import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
from sklearn.datasets import load_digits
from torch import Tensor

from rcmodel.assessment.report.formatting import create_verdict, format_count
from rcmodel.assessment.runner.output_files import REPORT_FILE, check_output_directory
from rcmodel.assessment.runner.stress_runner import stress
from rcmodel.assessment.scenarios.summary import ScenarioResult
from rcmodel.assessment.sizes import get_short_sizes
from rcmodel.faults import ChosenBits, WeightGuard, inject
from rcmodel.inference import predict
from rcmodel.io.files import PathLike
from rcmodel.model import Classifier, save
from rcmodel.progress import log
from rcmodel.runtime import Runtime
from rcmodel.training import train

NAMES = "zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine"
GROUPS = {"round": ["zero", "three", "five", "six", "eight", "nine"], "straight": ["one", "two", "four", "seven"]}
NEW_CLASS, EXCHANGED_LABELS = "nine", {"one": "seven", "seven": "one"}
TRAINING_COUNT, TEACHING_COUNT = 900, 450  # the remaining images are for testing
# An epsilon of 3/255 hardly affects digits of 8 x 8 pixels, so this uses the paper's largest. The control period
# has enough labels for fine-tuning to reach its last validation.
SIZES = replace(
    get_short_sizes(0), control=48, seeds=1, fault_seeds=3, attack_seeds=1, queries=38, flips=385, epsilon=10 / 255
)

Digits = tuple[Tensor, list[str]]
Printer = Callable[[str], None]


def run_demo(output_directory: PathLike, print_message: Printer = print) -> Path:
    """Describe each step through `print_message`, and return the path of the report."""
    directory = Path(output_directory)
    check_output_directory(directory, writes_tables=True)
    dataset = load_digits()
    order = torch.randperm(len(dataset.target), generator=torch.Generator().manual_seed(0))
    pixels = (torch.tensor(dataset.images)[order, None] * 255 / 16).byte()
    names = [NAMES[label] for label in dataset.target[order]]
    end = TRAINING_COUNT + TEACHING_COUNT
    parts = slice(TRAINING_COUNT), slice(TRAINING_COUNT, end), slice(end, None)
    training, teaching, testing = ((pixels[part], names[part]) for part in parts)
    known_testing = _filter_digits(testing, NEW_CLASS.__ne__)

    model = _train_model(_filter_digits(training, NEW_CLASS.__ne__), known_testing, print_message)
    save(model, model_path := directory / "digits.safetensors")
    _damage_and_repair(copy.deepcopy(model), known_testing, print_message)
    _adapt_runtime(Runtime(model), teaching, testing, print_message)

    print_message("\n5. Stress the first model with corruptions, faults, attacks, new classes and drift.")
    data = pixels[TRAINING_COUNT:], names[TRAINING_COUNT:]
    with _hide_log_messages():
        results = stress(model, data, directory, sizes=SIZES, path=model_path, min_accuracy=0.9, max_silent_error=0.05)
    print_message(f"   {create_verdict(results).sentences[0]}")
    for scenario in results.scenarios:
        print_message(f"   {scenario.title + ':':<33}{_describe_scenario(scenario)}")
    print_message("   The runtime detects attacks only on images larger than these 8 x 8 digits.")
    print_message(f"   Open {directory / REPORT_FILE}")
    return directory / REPORT_FILE


def _train_model(training: Digits, testing: Digits, print_message: Printer) -> Classifier:
    print_message(f"1. Train a small network on {len(training[1])} handwritten digits, with no {NEW_CLASS} among them.")
    with _hide_log_messages():
        model = train(training, hierarchy=GROUPS, backbone="tiny", flips=False, epochs=6, device="cpu")
    print_message(f"   It gets {_measure_accuracy(model, testing):.1%} of {len(testing[1])} other digits right:")
    for answer, name in zip(predict(model, testing[0][:3]), testing[1], strict=False):
        print_message(f"   for a {name}, it answers {answer.label or 'unknown'} (confidence {answer.confidence:.2f})")
    return model


def _damage_and_repair(model: Classifier, testing: Digits, print_message: Printer) -> None:
    print_message("\n2. Flip one bit in memory: the highest exponent bit of the first weight.")
    guard = WeightGuard(model)
    inject(model, ChosenBits({next(model.named_parameters())[0]: [30]}))
    print_message(f"   Accuracy is now {_measure_accuracy(model, testing):.1%}.")
    bits = format_count(sum(guard.repair().repaired.values()), "bit")
    print_message(f"   The guard restores {bits} from parity, and accuracy is {_measure_accuracy(model, testing):.1%}.")


def _adapt_runtime(runtime: Runtime, teaching: Digits, testing: Digits, print_message: Printer) -> None:
    def teach_digits(digits: Digits, test_digits: Digits, description: str) -> None:
        before = _measure_accuracy(runtime.model, test_digits)
        runtime.teach(*digits)
        for event in runtime.settle(complete=True):
            if event.kind in ("new_class", "drift"):
                print_message(f"   > {event.message}")
        after = _measure_accuracy(runtime.model, test_digits)
        print_message(f"   Accuracy on {description} goes from {before:.1%} to {after:.1%}.")

    def exchange_labels(digits: Digits) -> Digits:
        return digits[0], [EXCHANGED_LABELS.get(name, name) for name in digits[1]]

    print_message(f"\n3. Give it 20 images with a label that it has never seen, '{NEW_CLASS}'.")
    pixels, names = _filter_digits(teaching, NEW_CLASS.__eq__)
    teach_digits((pixels[:20], names[:20]), _filter_digits(testing, NEW_CLASS.__eq__), "other nines")
    print_message(f"\n4. Exchange the labels {' and '.join(map(repr, EXCHANGED_LABELS))} in 200 images, unannounced.")
    pixels, names = exchange_labels(teaching)
    teach_digits((pixels[-200:], names[-200:]), exchange_labels(testing), "all digits, under the new labels,")


def _describe_scenario(scenario: ScenarioResult) -> str:
    level = scenario.levels[0]
    lowest = min(row[0] for trial in scenario.trials for row in trial.accuracy)
    has_dropped = any(recovery.iterations for recovery in level.repeats)
    outcome = "not recovered" if scenario.status != "pass" else "recovered" if has_dropped else "held"
    return f"{outcome}; lowest {lowest:.0%}, at the end {level.final_accuracy.value:.0%}"


@contextmanager
def _hide_log_messages() -> Iterator[None]:
    """Keep warnings and progress bars. A bar tests the logger with an empty record."""

    def is_shown(record: logging.LogRecord) -> bool:
        return record.levelno > logging.INFO or not record.msg

    log.addFilter(is_shown)
    try:
        yield
    finally:
        log.removeFilter(is_shown)


def _filter_digits(digits: Digits, predicate: Callable[[str], bool]) -> Digits:
    indices = [index for index, name in enumerate(digits[1]) if predicate(name)]
    return digits[0][indices], [digits[1][index] for index in indices]


def _measure_accuracy(model: Classifier, digits: Digits) -> float:
    answers = predict(model, digits[0])
    return sum(answer.nearest == name for answer, name in zip(answers, digits[1], strict=True)) / len(answers)

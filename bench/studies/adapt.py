"""The result of one `adapt` call with 30 labeled images per class. Prints a JSON line for each case.

    python bench/studies/adapt.py MODEL cifar10/train --other cifar100/train --first 3500

`--first` is the number of files of each class that the model was trained on. The next 30 are passed to `adapt`, and
the last `--test-images` measure it, unless `--test` names another directory. The corrections are drawn from the 500
files after `--first`, and the queries from the next 170 for each of `--seeds`.
"""

import argparse
import json
from pathlib import Path

import torch

import rcmodel
from rcmodel.acceleration import keep_freed_memory
from rcmodel.data import list_images, load_batches
from rcmodel.inference import Predictor
from rcmodel.runtime import Runtime, adapt

SUPPLIED_COUNT, QUERY_COUNT, POOL_COUNT = 30, 100, 170  # the pool is per class


def list_rules(classes):
    """Return each case's labeling rule, and the classes whose images are supplied."""
    first, second, last = classes[1], classes[-1], classes[-2]
    similar = [name for name in ("cat", "dog") if name in classes] or classes[2:4]
    return {
        "unchanged": ({}, classes),
        "exchanged": ({first: second, second: first}, classes),
        "close classes exchanged, given alone": (dict(zip(similar, similar[::-1], strict=True)), similar),
        "rotated": (dict(zip(classes, classes[1:] + classes[:1], strict=True)), classes),
        "merged": ({first: second}, classes),
        "close classes merged": ({similar[0]: similar[1]}, classes),
        "renamed, given alone": ({last: "another name"}, [last]),
        "renamed, given alone and confirmed": ({last: "another name"}, [last]),
        "merged into two new names": ({name: f"kind {index % 2}" for index, name in enumerate(classes)}, classes),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("data", type=Path)
    parser.add_argument("--first", type=int, default=3500)
    parser.add_argument("--test", type=Path)
    parser.add_argument("--test-images", type=int, default=200, help="of each class")
    parser.add_argument("--other", type=Path, help="class directories that hold the unrelated classes")
    parser.add_argument("--new", nargs="*", default=["sunflower", "clock", "castle"])
    parser.add_argument("--cases", nargs="*", help="only those whose names start so")
    parser.add_argument("--seeds", type=int, default=3, help="of the case `queried`")
    parser.add_argument("--device")
    options = parser.parse_args()
    keep_freed_memory()
    model = rcmodel.load(options.model, device=options.device)
    classes, size = model.classes, model.encoder.config.source_size

    def read_images(directory, rows):
        return torch.cat([batch.pixels for batch in load_batches(list(list_images(directory))[rows], size)])

    tail, head = slice(-options.test_images, None), slice(options.first, options.first + SUPPLIED_COUNT)
    supplied = {name: read_images(options.data / name, head) for name in classes}
    test = {name: read_images((options.test or options.data) / name, tail) for name in classes}
    for name in options.new if options.other else ():
        supplied[name], test[name] = (
            read_images(options.other / name, slice(SUPPLIED_COUNT)),
            read_images(options.other / name, tail),
        )
    predictor = Predictor(model)
    features = {name: predictor.compute_features([images]) for name, images in test.items()}

    @torch.no_grad()
    def measure_accuracy(adapted, names, label_rule, prediction_rule=None):
        has_same_encoder = all(map(torch.equal, adapted.encoder.parameters(), model.encoder.parameters()))
        predictor, is_correct = Predictor(adapted), []
        for name in names:
            nearest = (
                adapted.judge(features[name] if has_same_encoder else predictor.compute_features([test[name]]))
                .nearest[:, 0]
                .tolist()
            )
            predicted = [adapted.classes[index] for index in nearest]
            is_correct += [
                (prediction_rule or {}).get(label, label) == label_rule.get(name, name) for label in predicted
            ]
        return round(sum(is_correct) / len(is_correct), 4)

    def run_adapt(initial, rule, names, is_confirmed=False):
        targets = [rule.get(name, name) for name in classes]
        merge = {old: new for old, new in rule.items() if is_confirmed or targets.count(new) > 1}
        pairs = [(image, rule.get(name, name)) for name in names for image in supplied[name]]
        result = adapt(initial, pairs, merge=merge)
        return result.model, [f"{event.kind} {event.rung or ''}".strip() for event in result.events]

    def is_requested(case):
        return not options.cases or case.startswith(tuple(options.cases))

    def print_row(**row):
        print(json.dumps(row), flush=True)

    def print_losses(case, pairs):
        result = adapt(model, pairs)
        losses = [measure_accuracy(model, [name], {}) - measure_accuracy(result.model, [name], {}) for name in classes]
        figures = {"worst_class_loss": round(max(losses), 4), "mean_loss": round(sum(losses) / len(losses), 4)}
        print_row(case=case, **figures, events=[event.message for event in result.events])

    for case, (rule, names) in list_rules(classes).items():
        if is_requested(case):
            adapted, events = run_adapt(model, rule, names, case.endswith("confirmed"))
            # The ideal is the old model with the rule applied to its answers.
            ideal = measure_accuracy(model, classes, rule, rule)
            print_row(case=case, accuracy=measure_accuracy(adapted, classes, rule), ideal=ideal, events=events)
    if is_requested("corrections"):
        first, second = list_rules(classes)["close classes exchanged, given alone"][1]
        corrections = {}
        for label, other in ((first, second), (second, first)):
            pool = read_images(options.data / label, slice(options.first, options.first + 500))
            is_error = predictor.judge(pool).nearest[:, 0].cpu() == classes.index(other)
            corrections[label] = [(image, label) for image in pool[is_error][:25]]
        cases = {"corrections": corrections[second], "corrections both ways": corrections[first] + corrections[second]}
        cases["corrections, misfiled"] = [(image, classes[-1]) for image in supplied[classes[0]][:4]]
        for case, pairs in cases.items():
            print_losses(case, pairs)
    for seed in range(options.seeds if is_requested("queried") else 0):
        rows, runtime = slice(start := options.first + seed * POOL_COUNT, start + POOL_COUNT), Runtime(model)
        pool = [(image, name) for name in classes for image in read_images(options.data / name, rows)]
        runtime.judge(torch.stack([image for image, _ in pool]))
        print_losses(f"queried {seed}", [pool[query.id] for query in runtime.queries(QUERY_COUNT)])
    if is_requested("split"):
        adapted, events = run_adapt(run_adapt(model, *list_rules(classes)["merged"])[0], {}, classes)
        print_row(
            case="split",
            accuracy=measure_accuracy(adapted, classes, {}),
            ideal=measure_accuracy(model, classes, {}),
            events=events,
        )
    for name in options.new if options.other and is_requested("new") else ():
        adapted, events = run_adapt(model, {}, [name])
        others = {
            "others": measure_accuracy(adapted, classes, {}),
            "others_before": measure_accuracy(model, classes, {}),
        }
        print_row(case=f"new class {name}", recall=measure_accuracy(adapted, [name], {}), **others, events=events)


if __name__ == "__main__":
    main()

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from rcmodel.cli.console import Json, exit_if_unreadable, print_json, print_message, print_table
from rcmodel.cli.options import Device, Model, Seed, open_model
from rcmodel.errors import InputError


def adapt(
    model: Model,
    data: Annotated[
        Path | None,
        Argument(metavar="DATA", help="A directory of classes, or a CSV of path,label. Optional with --merge."),
    ] = None,
    output: Annotated[Path | None, Option("--output", "-o", metavar="NEW", help="The model file to write.")] = None,
    unlabeled: Annotated[Path | None, Option(metavar="DIR", help="Images as they look now, with no labels.")] = None,
    hierarchy: Annotated[
        str | None, Option(metavar="FILE", help="A YAML file with the groups of the new classes, or 'folders'.")
    ] = None,
    merge: Annotated[
        list[str] | None,
        Option(metavar="OLD=INTO", help="Remove the class OLD, whose images are now INTO. Repeatable."),
    ] = None,
    validation: Annotated[
        Path | None, Option(metavar="DIR", help="Refuse an update that is worse on these labeled images.")
    ] = None,
    dry_run: Annotated[bool, Option("--dry-run", help="Report what would change, and write nothing.")] = False,
    fine_tune: Annotated[bool, Option(help="Train the backbone too. Without it, adapting takes seconds.")] = True,
    device: Device = None,
    seed: Seed = 0,
    json: Json = False,
) -> None:
    """Detect new classes, changed labels or changed images, and write an updated model. MODEL is not modified."""
    if data is None and not merge:
        raise InputError("DATA is required unless --merge is given")
    if output is None and not dry_run:
        raise InputError("--output is required unless --dry-run is given")
    from rcmodel import runtime
    from rcmodel.data import Replay
    from rcmodel.io.files import check_writable
    from rcmodel.model import save

    output_paths = [] if dry_run or output is None else [output, Replay.get_path_for_model(output)]
    for path in output_paths:
        check_writable(path, inputs=[model, Replay.get_path_for_model(model), data, hierarchy, validation])
    loaded, settings = open_model(model, device, replay=True), runtime.RuntimeSettings(fine_tune=fine_tune, seed=seed)
    mergers = _parse_mergers(merge or [], loaded.classes)
    result = runtime.adapt(loaded, data, unlabeled, hierarchy, settings, merge=mergers, validation=validation)
    if output_paths and not result.refusal:
        save(result.model, output_paths[0])
    if json:
        events = [event.as_json() for event in result.events]
        print_json(
            {"events": events, "classes": result.model.classes, "recalls": result.recalls, "refusal": result.refusal}
        )
    else:
        print("\n".join(event.message for event in result.events) or "Nothing has changed.")
        print("\nImages answered with their class, among those not trained on or relabeled (nearest: or rejected):")
        print_table(["class", "images", "before", "after", "95% interval", "nearest"], map(_format_row, result.recalls))
    if result.refusal:
        raise InputError(f"the update was refused, and nothing was written: {result.refusal}")
    written_paths = output_paths[: 1 + (result.model.replay is not None)]
    print_message(
        f"Wrote {' and '.join(map(str, written_paths))}." if written_paths else "Dry run: nothing was written."
    )
    exit_if_unreadable(len(result.unreadable))


def _format_row(row: dict[str, Any]) -> list[object]:
    before, after, nearest = ("-" if row[key] is None else f"{row[key]:.1%}" for key in ("before", "after", "nearest"))
    interval = "{:.0%} to {:.0%}".format(*row["interval"]) if row["interval"] else "-"
    return [row["class"], row["images"], before, after, interval, nearest]


def _parse_mergers(arguments: Sequence[str], classes: Sequence[str]) -> dict[str, str]:
    """A class name may contain '=', so each argument is split after the first prefix that names a class."""
    from rcmodel.data import find_name

    mergers: dict[str, str] = {}
    for argument in arguments:
        splits = [(argument[:index], argument[index + 1 :]) for index, char in enumerate(argument) if char == "="]
        if not splits:
            raise InputError(f"--merge must have the form OLD=INTO, got {argument!r}")
        old, target = next((split for split in splits if find_name(split[0], classes) is not None), splits[0])
        if mergers.setdefault(old, target) != target:
            raise InputError(f"--merge gives the class {old!r} two targets, {mergers[old]!r} and {target!r}")
    return mergers

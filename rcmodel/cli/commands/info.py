from rcmodel.cli.console import Json, print_json, print_table
from rcmodel.cli.options import Model, open_model
from rcmodel.cli.performance_output import describe_expected_performance


def info(model: Model, json: Json = False) -> None:
    """Show a model's classes, figures, parent and update history."""
    from rcmodel.model.description import describe_model

    classifier = open_model(model, "cpu", replay=True)
    description = describe_model(classifier)
    if json:
        print_json(description)
        return
    for key, value in description.items():
        if value is not None and key not in ("classes", "groups", "expected", "history"):
            print(f"{key.replace('_', ' '):<14}{value}")
    print()
    print_table(["class", "group"], ([name, description["groups"].get(name, "")] for name in description["classes"]))
    figures = "\n".join(describe_expected_performance(classifier))
    print(f"\n{figures or 'No figures are stored for this version; measure it with `rcmodel evaluate`.'}")
    for number, record in enumerate(description["history"], 1):
        changes = [
            f"{kind} {', '.join(record[f'{kind}_classes'])}"
            for kind in ("changed", "removed")
            if record[f"{kind}_classes"]
        ]
        print(f"\nUpdate {number}, of {'; '.join([record['parent'], *changes])}")
        print("\n".join(f"  {step}" for step in record["steps"]))

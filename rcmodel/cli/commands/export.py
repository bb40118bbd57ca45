from pathlib import Path
from typing import Annotated

from typer import Option

from rcmodel.cli.console import print_message
from rcmodel.cli.options import Model, Rejection, open_model
from rcmodel.io.files import check_writable


def export(
    model: Model,
    output: Annotated[Path, Option("--output", "-o", metavar="FILE.onnx", help="The file to write.")],
    rejection: Rejection = None,
    probability: Annotated[bool, Option("--probability", help="Add the output `probability`.")] = False,
) -> None:
    """Write the model as ONNX, including its preprocessing, fallback and rejection."""
    import rcmodel
    from rcmodel.data import Replay

    check_writable(output, inputs=[model, Replay.get_path_for_model(model)])
    rcmodel.export(open_model(model, "cpu", rejection), output, probability)
    print_message(
        f"Wrote {output}. It has no guard against memory faults and does not adapt: only rcmodel.Runtime does those."
    )

import sys
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from rcmodel.cli.console import print_json
from rcmodel.cli.options import Device
from rcmodel.errors import InputError


def serve(
    model: Annotated[
        Path | None,
        Argument(metavar="MODEL", help="A model file. With --replica, also a learner's STATE/published directory."),
    ] = None,
    state: Annotated[Path | None, Option(metavar="DIR", help="Where labels, images and versions are kept.")] = None,
    host: Annotated[str, Option(help="Any address but loopback requires a token.")] = "127.0.0.1",
    port: Annotated[int, Option(help="0 selects a free port.")] = 8000,
    token: Annotated[str | None, Option(envvar="RCMODEL_TOKEN", help="The secret that clients must send.")] = None,
    allowed_host: Annotated[
        list[str] | None, Option(metavar="NAME", help="A host name under which clients reach it. Repeatable.")
    ] = None,
    watch: Annotated[
        Path | None, Option(metavar="DIR", help="Also answer for new files here, as JSON lines on standard output.")
    ] = None,
    require_approval: Annotated[
        bool, Option("--require-approval", help="Apply an update only after an operator approves it.")
    ] = False,
    fine_tune: Annotated[bool, Option(help="Let updates train the backbone too.")] = True,
    kept_versions: Annotated[int, Option(help="The number of updates that can be undone.")] = 3,
    replica: Annotated[bool, Option("--replica", help="Only answer, keep no state, and follow MODEL.")] = False,
    name: Annotated[str, Option(help="The model's name in the Open Inference Protocol.")] = "rcmodel",
    disk_budget: Annotated[int, Option(metavar="MB", help="For stored images and labels.")] = 2048,
    max_upload: Annotated[int, Option(metavar="MB", help="The largest request body.")] = 64,
    max_pending: Annotated[int, Option(help="The number of waiting images from which requests get 503.")] = 128,
    device: Device = None,
    demo: Annotated[bool, Option("--demo", help="Serve a generated model with a simulated camera.")] = False,
) -> None:
    """Answer over HTTP, learn from labels, and serve a page for operators."""
    if demo == (model is not None):
        raise InputError("pass either MODEL or --demo, and not both")
    from rcmodel import server
    from rcmodel.acceleration import keep_freed_memory
    from rcmodel.server.demo import serve_demo
    from rcmodel.server.settings import DEFAULT_RUNTIME_SETTINGS

    settings = server.ServerSettings(
        host=host,
        port=port,
        token=token,
        allowed_hosts=tuple(allowed_host or ()),
        name=name,
        replica=replica,
        watch=watch,
        disk_budget=disk_budget,
        max_upload=max_upload,
        max_pending=max_pending,
        device=device,
        runtime=replace(
            DEFAULT_RUNTIME_SETTINGS, watch_only=require_approval, fine_tune=fine_tune, kept_versions=kept_versions
        ),
    )
    keep_freed_memory()
    if model is None:
        serve_demo(state, settings)
    else:
        server.serve(model, state, settings, _print_row)


def _print_row(row: dict[str, Any]) -> None:
    print_json(row)
    sys.stdout.flush()

"""The `fslfast` command. Each command imports torch only when it runs, so that `--help` answers at once."""

import sys
from collections.abc import Sequence
from typing import Annotated

import typer

from fsl_cli import bench, torchrun
from fsl_cli.cache import cache
from fsl_cli.compare import compare
from fsl_cli.console import explain, notice, say, showing_notices, stderr
from fsl_cli.doctor import doctor
from fsl_cli.embed import embed
from fsl_cli.eval import evaluate
from fsl_cli.export import export
from fsl_cli.fit import fit
from fsl_cli.label import label
from fsl_cli.options import with_groups
from fsl_cli.predict import predict
from fsl_cli.reproduce import reproduce
from fsl_cli.serve import serve
from fsl_cli.suggest import suggest
from fsl_cli.train import train

app = typer.Typer(
    help="Few-shot image classification on fused kernels.\n\n"
    "For photos with no labels yet: fslfast label PHOTOS\n\n"
    "With a few examples of each class: fslfast predict NEW_PHOTOS --support CLASS_FOLDERS\n\n"
    "For a paper's figure: fslfast train proto --way 20",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (label, suggest, predict, fit, embed, export, serve, train, evaluate, compare, reproduce, doctor, cache):
    name = "eval" if command is evaluate else command.__name__
    app.command(name)(with_groups(command))
app.add_typer(bench.app, name="bench")


def _print_version(is_asked: bool) -> None:
    if not is_asked:
        return
    from importlib import metadata  # slow to import

    try:
        version = metadata.version("fslfast")
    except metadata.PackageNotFoundError:
        version = "(not installed, so its version is unknown)"
    say(f"fslfast {version}")
    raise typer.Exit


@app.callback()
def _before_any_command(
    context: typer.Context,
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit.")
    ] = False,
) -> None:
    if context.invoked_subcommand not in torchrun.COMMANDS:
        torchrun.refuse_if_distributed(str(context.invoked_subcommand))


def main(arguments: Sequence[str] | None = None) -> None:
    """Run a command line. A failure that the user can mend is shown as one line, without a traceback."""
    if arguments is None:
        arguments = sys.argv[1:]
    with torchrun.joining() as is_first_error:
        try:
            with showing_notices():
                app(arguments, prog_name="fslfast")
        except Exception as error:
            message = explain(error, arguments)
            if message is None:
                raise
            stderr.quiet = not is_first_error()
            notice(f"Error: {message}", "red")
            sys.exit(1)

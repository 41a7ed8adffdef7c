"""The `fslfast` command. Each command imports torch only when it runs, so that `--help` answers at once."""

import sys
from collections.abc import Sequence

import typer

from fsl_cli import bench
from fsl_cli.console import explain, showing_notices, stderr
from fsl_cli.doctor import doctor
from fsl_cli.eval import evaluate
from fsl_cli.reproduce import reproduce
from fsl_cli.train import train

app = typer.Typer(
    help="Few-shot image classification on fused kernels. Start with: fslfast train proto --way 20",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command("train")(train)
app.command("eval")(evaluate)
app.command("reproduce")(reproduce)
app.command("doctor")(doctor)
app.add_typer(bench.app, name="bench")


def main(arguments: Sequence[str] | None = None) -> None:
    try:
        with showing_notices():
            app(arguments, prog_name="fslfast")
    except Exception as error:
        message = explain(error)
        if message is None:
            raise
        stderr.print(f"Error: {message}", style="red")
        sys.exit(1)

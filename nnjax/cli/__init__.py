"""The `nnjax` command. Each subcommand imports JAX only when it runs, so that help is quick."""

import io
import sys
import warnings
from typing import Annotated, NoReturn

import typer

import nnjax
from nnjax.cli import eval, export, inspect, new, plan, predict, train
from nnjax.errors import NnjaxError
from nnjax.kernels.cpu import library

_SHOWN = 1500

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("new")(new.command)
app.command("train")(train.command)
app.command("eval")(eval.command)
app.command("predict")(predict.command)
app.command("inspect")(inspect.command)
app.command("plan")(plan.command)
app.command("export")(export.command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"nnjax {nnjax.__version__} ({library.describe()})")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool,
        typer.Option(
            "--version",
            callback=_print_version,
            is_eager=True,
            help="Show the version, and the CPU kernels in use.",
        ),
    ] = False,
) -> None:
    """Low-precision training in JAX, for models that ship to devices."""


def main(arguments: list[str] | None = None) -> None:
    """Run the command. A user's mistake gives one message on stderr and exit status 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names need not fit the locale
    with warnings.catch_warnings():
        warnings.showwarning = lambda message, *_, **__: print(
            f"warning: {message}", file=sys.stderr
        )
        warnings.filterwarnings("default", module="nnjax")
        try:
            app(arguments, prog_name="nnjax")
        except (NnjaxError, OSError) as error:
            _fail(str(error))
        except (MemoryError, RuntimeError) as error:
            if isinstance(error, RuntimeError) and "RESOURCE_EXHAUSTED" not in str(error):
                raise
            _fail(f"out of memory ({error}). Use a smaller model or batch; see `nnjax plan`.")


def _fail(message: str) -> NoReturn:
    """A message may quote a value of any length. Its ends hold the place and the advice."""
    if len(message) > 2 * _SHOWN:
        message = f"{message[:_SHOWN]} ... {message[-_SHOWN:]}"
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)

"""The `nnjax` command. A subcommand imports JAX only when it runs, so that `--help` is quick."""

import io
import sys
import warnings
from typing import Annotated, NoReturn

import typer

import nnjax
from nnjax.cli import cache
from nnjax.cli.compare import compare_command
from nnjax.cli.export import export_command
from nnjax.cli.inference import evaluate_command, predict_command
from nnjax.cli.inspect import inspect_command, plan_command
from nnjax.cli.new import new_command
from nnjax.cli.train import train_command
from nnjax.errors import NnjaxError
from nnjax.kernels.cpu import library

_MAX_MESSAGE_END = 1500  # characters

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command("new")(new_command)
app.command("train")(train_command)
app.command("compare")(compare_command)
app.command("eval")(evaluate_command)
app.command("predict")(predict_command)
app.command("inspect")(inspect_command)
app.command("plan")(plan_command)
app.command("export")(export_command)


def _print_version(asked: bool) -> None:
    if asked:
        print(f"nnjax {nnjax.__version__} ({library.describe()})")
        raise typer.Exit


_VERSION = typer.Option(
    "--version",
    callback=_print_version,
    is_eager=True,
    help="Show the version, and which CPU kernels are in use.",
)


@app.callback()
def _options(version: Annotated[bool, _VERSION] = False) -> None:
    """Low-precision training in JAX, for models that ship to devices.

    Compiled programs and decoded files are kept in your cache folder. Set NNJAX_CACHE to another
    folder, or to off.
    """
    cache.turn_on()


def main(arguments: list[str] | None = None) -> None:
    """Run the command. A mistake in the input prints one message on stderr, and exits with 2."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # names need not fit the locale
    with warnings.catch_warnings():
        warnings.showwarning = lambda text, *_, **__: _show_warning(str(text))
        warnings.filterwarnings("default", module="nnjax")
        try:
            app(arguments, prog_name="nnjax")
        except (NnjaxError, OSError) as error:
            _fail(str(error))
        except (MemoryError, RuntimeError) as error:
            if not is_out_of_memory(error):
                raise
            _fail(f"out of memory ({error}). Use a smaller model or batch; see `nnjax plan`.")


def _show_warning(warning: str) -> None:
    if not cache.handles(warning):
        print(f"warning: {warning}", file=sys.stderr)


def is_out_of_memory(error: BaseException) -> bool:
    """Whether Python or JAX ran out of memory. It reads JAX's error code without importing JAX."""
    code = getattr(error, "error_code_string", None)
    return isinstance(error, MemoryError) or code == "RESOURCE_EXHAUSTED"


def _fail(message: str) -> NoReturn:
    """Print an error and exit. A long message keeps its ends, with the place and the advice."""
    if len(message) > 2 * _MAX_MESSAGE_END:
        message = f"{message[:_MAX_MESSAGE_END]} ... {message[-_MAX_MESSAGE_END:]}"
    print(f"error: {message}", file=sys.stderr)
    sys.exit(2)

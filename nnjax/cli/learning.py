"""The flags with which a C file learns on the board."""

import re
from typing import TYPE_CHECKING, Annotated, Any

import typer

from nnjax.errors import NnjaxError

if TYPE_CHECKING:
    from nnjax.interop.c.export import CModel
    from nnjax.interop.c.verification import Verified

Learn = Annotated[
    list[str] | None,
    typer.Option(
        metavar="PARTS",
        help="Let a .c train these parts on the board: 'last 2', biases, 'first half', "
        "'units 0:8' or all. Or repeat it with a layer's name or pattern, or as PATTERN=PART.",
    ),
]
Optimizer = Annotated[
    str | None,
    typer.Option(metavar="adam|sgd", help="With --learn, the optimiser. Default: adam."),
]
LearningRate = Annotated[
    float | None,
    typer.Option(
        help="With --learn, the learning rate. Default: 0.003, times 1 - momentum for sgd."
    ),
]
Momentum = Annotated[float | None, typer.Option(help="With --optimizer sgd, its momentum.")]
Loss = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME",
        help="With --learn: cross_entropy, binary_cross_entropy, mse or mae. Repeat it for several "
        "outputs. Default: the loss that the model was trained with.",
    ),
]

# What `trainable` takes for the whole model. Anything else is a pattern.
_SETTING = r"all|biases|none|auto|(last|first|second|units|lora) .*"


def options(
    learn: list[str] | None,
    optimizer: str | None,
    learning_rate: float | None,
    momentum: float | None,
    loss: list[str] | None,
) -> dict[str, Any]:
    """The flags as the keywords of `nnjax.export`. Without --learn there are none."""
    settings = {"type": optimizer, "learning_rate": learning_rate, "momentum": momentum}
    settings = {key: value for key, value in settings.items() if value is not None}
    if not learn:
        if settings or loss:
            raise NnjaxError(
                "--optimizer, --learning-rate, --momentum and --loss have no use here. Add "
                "--learn, such as --learn 'last 1'."
            )
        return {}
    if momentum is not None:
        settings.setdefault("type", "sgd")
    losses = loss[0] if loss and len(loss) == 1 else loss or None
    return {"learn": _parts(learn), "optimizer": settings, "loss": losses}


def summary(generated: "CModel", verified: "Verified | None") -> dict[str, Any]:
    """What to report of a C file that learns, and nothing for any other."""
    if not (plan := generated.learning):
        return {}
    result = {
        "learnt_values": plan.values,
        "optimizer": str(plan.optimizer),
        "saved_bytes": plan.saved_bytes,
    }
    if verified and verified.learning:
        result["learning_steps"] = verified.learning.steps
        if verified.measured:
            most = verified.learning.measured
            result["learning_instructions"] = most.instructions
            result["learning_stack_bytes"] = most.stack_bytes
    return result


def _parts(flags: list[str]) -> str | dict[str, str]:
    if settings := [flag for flag in flags if re.fullmatch(_SETTING, flag)]:
        if len(flags) > 1:
            raise NnjaxError(
                f"--learn {settings[0]!r} is for the whole model. To give --learn several times, "
                "write each as PATTERN=PART."
            )
        return settings[0]
    table = dict(flag.rsplit("=", 1) if "=" in flag else [flag, "all"] for flag in flags)
    if len(table) < len(flags):
        raise NnjaxError("--learn is given twice for the same layers. Give each pattern once.")
    return table

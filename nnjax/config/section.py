"""What every section of a config is made of."""

from typing import Annotated, Any

import pydantic
from pydantic import BeforeValidator, Field


def _as_names(value: Any) -> Any:
    """One name or several. A column may be named 0, which YAML and `--set` read as a number."""
    names = value if isinstance(value, list) else [value]
    return [str(name) if type(name) is int else name for name in names]


def or_table(key: str) -> BeforeValidator:
    return BeforeValidator(lambda value: {key: value} if isinstance(value, str) else value)


def _as_text(value: Any) -> Any:
    """An .ini holds only text, which `--set` may have read as a number or a boolean."""
    return str(value).lower() if isinstance(value, int | float) else value


Text = Annotated[str, BeforeValidator(_as_text)]
Names = Annotated[list[str], BeforeValidator(_as_names)]
Count = Annotated[int, Field(ge=1, lt=2**31)]
Whole = Annotated[int, Field(ge=0, lt=2**31)]
Rate = Annotated[float, Field(ge=0)]
Share = Annotated[float, Field(ge=0, lt=1)]


class Section(pydantic.BaseModel):
    model_config = pydantic.ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False
    )

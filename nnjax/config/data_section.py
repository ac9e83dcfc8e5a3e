"""The keys under [data]."""

from typing import Annotated

from nnjax.config.section import Count, Names, Section, Share, or_table


class File(Section):
    """A data file or Python function, and what to take from it."""

    path: str
    inputs: Names | None = None
    label: Names | None = None
    lengths: str | None = None


class Data(Section):
    train: Annotated[File, or_table("path")]
    validation: Annotated[Share | File | None, or_table("path")] = None
    inputs: Names | None = None
    label: Names | None = None
    lengths: str | None = None
    columns: Names | None = None
    drop: Names | None = None
    categories: Names | None = None
    window: Count | None = None
    shape: list[Count] | None = None
    standardize: bool = False
    shuffle: bool = True

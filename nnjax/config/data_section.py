"""The keys under [data]."""

from typing import Annotated

from nnjax.config.section import Count, Names, Section, Share, or_table


class File(Section):
    """A data file or Python function, and what to take from it. A plain path stands for this table.

    Attributes:
        path: The file, or `file.py:function`.
        inputs: As under `[data]`, for this file.
        label: Likewise.
        lengths: Likewise.
    """

    path: str
    inputs: Names | None = None
    label: Names | None = None
    lengths: str | None = None


class Data(Section):
    """What to train on.

    Attributes:
        train: A data file, a Python function, or a table of the keys below.
        validation: A fraction of the training data to hold out; or data of its own, as `train`.
        inputs: The array or arrays of inputs. The default is `x`, or the only one.
        label: A column or a list of them; an array, or one for each loss; or a file beside a .npy
            or IDX. In an .npz the default is `y`.
        lengths: The array or file that has the lengths of padded sequences.
        columns: A table's input columns. The default is all but the label.
        drop: Columns to leave out.
        categories: Columns to take as categories whatever they hold, such as numeric codes.
            Columns of text are taken so anyway.
        window: Cuts a table into sequences of this many rows.
        shape: That of one input in a .dat, for new `layers`.
        standardize: Standardises the inputs, with a `Standardize` layer first, and the labels of a
            regression, with a `Destandardize` layer last.
        shuffle: If false, rows keep their order and the last ones are held out: of each class, if
            they are sorted by class.
    """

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

"""What a column's type means: categories that are numbers, dates as days, and single precision as it was written."""

import polars as pl

NUMBERED = pl.Categorical(pl.Categories("numbers", "woulda"))
"""The type of categories that are numbers, such as shops. Models take them one by one, and policies as numbers."""

MICROSECONDS_A_DAY = 86_400_000_000


def is_quantity(column: pl.Series) -> bool:
    """Whether it holds numbers or dates, which a model may interpolate, and not categories."""
    return column.dtype.is_numeric() or column.dtype.is_temporal()


def categorical(column: pl.Series) -> pl.Series:
    """The column as categories. Ordered labels keep their order.

    >>> categorical(pl.Series([10, 9])).dtype == NUMBERED
    True
    """
    if isinstance(column.dtype, pl.Categorical | pl.Enum | pl.Boolean):
        return column
    if column.dtype.is_float():
        column = column.fill_nan(None)
        whole = column.cast(pl.Int64, strict=False)
        column = whole if whole.eq_missing(column).all() else column
    return spelled(column).cast(pl.String).cast(NUMBERED if column.dtype.is_numeric() else pl.Categorical)


def plain(column: pl.Series) -> pl.Series:
    """Numbered categories as their numbers, and any other column as it is."""
    if column.dtype != NUMBERED:
        return column
    text = column.cast(pl.String)
    whole = text.cast(pl.Int64, strict=False)
    return whole if whole.null_count() == text.null_count() else text.cast(pl.Float64)


def spelled(column: pl.Series) -> pl.Series:
    """Durations as hours, minutes and seconds, and any other column as it is.

    >>> spelled(pl.Series([95_400_000, -500], dtype=pl.Duration("ms"))).to_list()
    ['26:30:00', '-0:00:00.500']
    """
    if column.dtype != pl.Duration:
        return column
    length = pl.first().dt.total_microseconds()
    hour = MICROSECONDS_A_DAY // 24
    rest = (length.abs() % hour * 1000).cast(pl.Time).dt.to_string(":%M:%S%.f")
    text = pl.concat_str(pl.when(length < 0).then(pl.lit("-")).otherwise(pl.lit("")), length.abs() // hour, rest)
    return column.to_frame().select(text.alias(column.name)).to_series()


def numeric(column: pl.Series) -> pl.Series:
    """`plain`, with dates as days since 1970 by the local clock, and durations and times of day in days.

    >>> from datetime import datetime
    >>> numeric(pl.Series([datetime(1970, 1, 3, 12)])).to_list()
    [2.5]
    """
    if column.dtype == pl.Date:
        return column.cast(pl.Int64)
    if column.dtype == pl.Datetime:
        return column.dt.replace_time_zone(None).dt.epoch("us") / MICROSECONDS_A_DAY
    if column.dtype.is_temporal():
        return column.cast(pl.Duration("us")).dt.total_microseconds() / MICROSECONDS_A_DAY
    return plain(column)


def in_one_order(columns: list[pl.Series]) -> list[pl.Series]:
    """Columns of one variable's labels, in the order of the first that lists them all, or else with no order."""
    types = [column.dtype for column in columns]
    if pl.Enum not in types or len(set(types)) == 1:
        return columns
    texts = [column.cast(pl.String) for column in columns]
    labels = set(pl.concat(texts).drop_nulls().unique())
    for dtype in types:
        if isinstance(dtype, pl.Enum) and labels <= set(dtype.categories):
            return [text.cast(dtype) for text in texts]
    return texts


def standardised(table: pl.DataFrame) -> pl.DataFrame:
    """The table with one type for floats and one for unordered labels.

    Single precision becomes the decimal that it prints as, so that its 0.1 equals a policy's.

    >>> standardised(pl.DataFrame({"dose": [0.1]}, {"dose": pl.Float32})).item()
    0.1
    """
    casts = []
    for index, dtype in enumerate(table.dtypes):
        if dtype in (pl.Float16, pl.Float32, pl.Decimal):
            casts.append(pl.nth(index).cast(pl.String).cast(pl.Float64))
        elif isinstance(dtype, pl.Categorical) and dtype not in (pl.Categorical, NUMBERED):
            casts.append(pl.nth(index).cast(pl.String).cast(pl.Categorical))
    return table.with_columns(casts) if casts else table


def described(column: pl.Series, written_as: str | None = None) -> str:
    """What a column holds, in a few words. `written_as` names the text that it was read from.

    >>> described(pl.Series([5.0, None]), "money"), described(pl.Series(["s", "m"], dtype=pl.Enum(["s", "m"])))
    ('numbers, from money, 1 missing', '2 ordered labels')
    """
    words = [_contents(column)]
    if written_as and is_quantity(column):
        words.append(f"from {written_as}")
    missing = (column.fill_nan(None) if column.dtype.is_float() else column).null_count()
    if missing:
        words.append(f"{missing:,} missing")
    return ", ".join(words)


def _contents(column: pl.Series) -> str:
    if column.dtype.is_numeric():
        return "numbers"
    if column.dtype.is_nested():
        return "arrays"
    names = {pl.Boolean: "true or false", pl.Date: "dates", pl.Datetime: "dates with times"}
    names |= {pl.Time: "times of day", pl.Duration: "durations"}
    for dtype, name in names.items():
        if column.dtype == dtype:
            return name
    count = column.drop_nulls().n_unique()
    if column.dtype == NUMBERED:
        return f"{count:,} numbered {'category' if count == 1 else 'categories'}"
    return f"{count:,} {'ordered ' if column.dtype == pl.Enum else ''}{'label' if count == 1 else 'labels'}"

"""Whether the trials can read the data that a training config names. Where they cannot, the user is told."""

from typing import Any

from autofit.configs.dialect import Dialect, NamedData, Reading
from autofit.errors import BadInput
from autofit.values import data_source
from autofit.workload.workload import Workload


def data_settings(
    dialect: Dialect, reading: Reading, typed: dict[str, Any], workload: Workload
) -> tuple[dict[str, Any], list[str]]:
    """The settings to add, and notes."""
    if typed.get("data") == "none":
        return {"data": None}, []
    is_full_anyway = reading.fills_rows or (workload.packing and dialect.trainer != "trl")
    if given := [key for key in ("data", "eval_data") if key in typed]:
        if is_full_anyway:
            raise BadInput(
                f"This file packs or pads every row to its full length, whatever the data. Leave {given[0]} out."
            )
        is_alike = dialect.trainer == "trl" and not (reading.data and reading.data.obstacle)
        if "data" in typed:
            return {}, [] if is_alike else [own_formatting_note(dialect)]
    if (named := reading.data) is None or is_full_anyway:
        return {}, [f"Full-length rows stand in for {named.source}, as every row is filled."] if named else []
    if obstacle := named.obstacle or _obstacle(named, workload):
        return {}, [
            f"Full-length rows stand in for {named.source}, because {obstacle}. Shorter rows need less memory; "
            "data= measures on rows as autofit formats them."
        ]
    return {"data": data_source("data", named.source), "subset": named.subset, "split": named.split}, []


def own_formatting_note(dialect: Dialect) -> str:
    return f"The trials read the data as autofit formats it. Rows that {dialect.title} makes longer may not fit."


def _obstacle(named: NamedData, workload: Workload) -> str | None:
    """Tries the first row."""
    from autofit.data.files import open_data
    from autofit.data.shapes import refuse_other_training
    from autofit.data.tokens import Tokenizing

    try:
        place, row = next(open_data("data", data_source("data", named.source), named.subset, named.split).records)
    except (BadInput, StopIteration) as error:
        return f"it cannot be read ({_first_sentence(error) or 'it is empty'})"
    if isinstance(row, dict):
        refuse_other_training([column for column in row if row[column]], place)
    try:
        tokenizing = Tokenizing(workload)
        list(tokenizing.rows(iter([(place, row)])))
    except BadInput as error:
        return f"its rows cannot be made ({_first_sentence(error)})"
    return "TRL does not read alpaca's columns" if tokenizing.shape == "alpaca" else None


def _first_sentence(error: Exception) -> str:
    return str(error).partition(". ")[0][:200]

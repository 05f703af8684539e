"""From the user's keys to a request, by way of their training config if they name one."""

from collections.abc import Mapping

from autofit.configs.format import NamedData
from autofit.configs.machine import on_this_machine
from autofit.configs.request import asks_for_flash, keys_beside_config, request_from_config
from autofit.errors import BadInput
from autofit.knobs.request import Request, read_keys, read_request
from autofit.values import data_source
from autofit.workload.workload import Workload

__all__ = ["asks_for_flash", "keys_beside_config", "on_this_machine", "request_from"]


def request_from(given: Mapping[str, object]) -> Request:
    if "from_config" not in read_keys(given):
        return read_request(given)
    from autofit.report.progress import plain_console

    return request_from_config(given, lambda text: plain_console(stderr=True).print(text, soft_wrap=True), _obstacle)


def _obstacle(named: NamedData, workload: Workload) -> str | None:
    """Tries the first row. That needs a tokenizer, which configs/ may not import."""
    from autofit.data.fields import refuse_other_training
    from autofit.data.files import open_data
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

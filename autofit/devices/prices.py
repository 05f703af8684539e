"""What the user pays for a card, by the hour. autofit ships no prices."""

from collections.abc import Mapping, Sequence

from autofit import values
from autofit.devices.gpus import card_name
from autofit.errors import BadInput

Prices = tuple[tuple[str, float], ...]
"""Pairs of a card's name and its price. Either every name is given, or all are empty."""


def read_prices(key: str, value: object) -> Prices:
    given = value
    if isinstance(value, Mapping):
        given = [f"{card}:{price}" for card, price in value.items()]
    prices = []
    for item in values.items(key, given):
        card, _, amount = str(item).replace("=", ":").rpartition(":")
        number = amount.strip().lower().removeprefix("$").removesuffix("/hr").removesuffix("/h")
        prices.append((card_name(card), values.positive_number(10**6, 2.5)(key, number)))
    cards = [card for card, _ in prices]
    names_each_once = all(cards) and len(set(cards)) == len(cards)
    if any(cards) and not names_each_once:
        values.refuse(key, value, f"must name each card once. Try {key}=h100:2.5,rtx-4090:0.4.")
    return tuple(prices)


def prices_by_card(prices: Prices, cards: Sequence[str]) -> dict[str, float]:
    """Return the price of each card that has one. Prices with no names follow the order of `cards`."""
    named = {card: price for card, price in prices if card}
    for card in named:
        if card not in cards:
            raise BadInput(f"price names {card}, which is not among gpu={','.join(cards)}. Add it there.")
    if named or not prices:
        return named
    amounts = [price for _, price in prices]
    if len(amounts) != len(cards):
        example_cards = cards[:2] or ["h100"]
        example = ",".join(f"{card}:{amounts[0]:g}" for card in example_cards)
        counts = f"{values.counted(len(amounts), 'price')} for {values.counted(len(cards), 'named card')}"
        raise BadInput(f"There is a price for each card, and this is {counts}. Name them, as in price={example}.")
    return dict(zip(cards, amounts, strict=True))


def only_price(prices: Prices) -> float | None:
    """Return the price of a search's one device, if it was given."""
    if not prices:
        return None
    if len(prices) > 1:
        raise BadInput("A search measures one device, so it takes one price, as in price=2.5. `plan` compares cards.")
    _, price = prices[0]
    return price

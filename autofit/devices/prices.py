"""What the user pays for a card, by the hour. autofit ships no prices."""

from collections.abc import Mapping, Sequence

from autofit import values
from autofit.devices.gpus import card_name
from autofit.errors import BadInput

Prices = tuple[tuple[str, float], ...]
"""Each with its card's name, or all with none."""


def read_prices(key: str, value: object) -> Prices:
    given = [f"{card}:{each}" for card, each in value.items()] if isinstance(value, Mapping) else value
    prices = []
    for item in values.items(key, given):
        card, _, amount = str(item).replace("=", ":").rpartition(":")
        bare = amount.strip().lower().removeprefix("$").removesuffix("/hr").removesuffix("/h")
        prices.append((card_name(card), values.positive_number(10**6, 2.5)(key, bare)))
    cards = [card for card, _ in prices]
    if any(cards) and (not all(cards) or len(set(cards)) < len(cards)):
        values.refuse(key, value, f"must name each card once. Try {key}=h100:2.5,rtx-4090:0.4.")
    return tuple(prices)


def prices_by_card(prices: Prices, cards: Sequence[str]) -> dict[str, float]:
    """Prices with no names follow the order of `cards`."""
    named = {card: price for card, price in prices if card}
    if unknown := [card for card in named if card not in cards]:
        raise BadInput(f"price names {unknown[0]}, which is not among gpu={','.join(cards)}. Add it there.")
    if prices and not named and len(prices) != len(cards):
        example = ",".join(f"{card}:{prices[0][1]:g}" for card in cards[:2] or ["h100"])
        counts = f"{values.counted(len(prices), 'price')} for {values.counted(len(cards), 'named card')}"
        raise BadInput(f"There is a price for each card, and this is {counts}. Name them, as in price={example}.")
    return named or dict(zip(cards, (price for _, price in prices), strict=False))


def only_price(prices: Prices) -> float | None:
    """For a search, which has one kind of device."""
    if len(prices) > 1:
        raise BadInput("A search measures one device, so it takes one price, as in price=2.5. `plan` compares cards.")
    return prices[0][1] if prices else None

"""From a trace to the bytes and seconds of the whole model on a card. It needs no torch."""

"""Running a model's layers on each distinct token of a batch once, while the code above them sees the whole batch.

`layout` finds those tokens, and `packing` moves tensors between [rows, width] and [1, tokens]. `backbone` does that
around the layers, `attention` keeps the rows apart in them, and `unread` skips tokens that no loss reads. `tokens`
puts them all on a trainer's models.
"""

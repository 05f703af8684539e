"""The step of a trainer that generates the rows that it learns from, as GRPO and RLOO do.

`making` generates and scores a step's completions, in `pieces` where need be. `completions` turns them into plain rows
of tokens, which `mixin` hands to the usual step.
"""

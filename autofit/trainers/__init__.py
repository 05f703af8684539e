"""A module for each kind of trainer. Trials and the user's own run both get their trainer here.

`builder` is the base. `supervised`, `sft`, `preference` and `rollouts` are the kinds that autofit builds, and `own`
wraps any of them when the model and the trainer are the user's. The other modules are their helpers.
"""

"""Showing a run to people.

`accounts/` says what a run found, as a `Document`, from the sentences in `wording/`. `terminal/` and `html/` each
render that document. Their tables of trials, and `charts/`, start from `trial_rows.py`.
"""

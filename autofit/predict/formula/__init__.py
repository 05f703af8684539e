"""Rough memory and time from a model's dimensions, with no trace and no torch."""

from autofit.predict.formula.whole_job import Formula

__all__ = ["Formula"]

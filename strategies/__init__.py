"""The built-in strategy files, installed as autofit.strategies."""

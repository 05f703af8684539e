"""The predicted trials of a plan: choosing candidates, and predicting each from a trace of its own."""

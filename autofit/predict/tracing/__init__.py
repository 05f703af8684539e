"""Running a few layers on tensors with no data, to record a trace. It needs torch."""

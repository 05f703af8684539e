"""What is asked for, as plain data: settings, the workload, knobs and optimizers. It imports no torch."""

"""Which candidate next, when to stop, and why nothing fits. It imports no torch."""

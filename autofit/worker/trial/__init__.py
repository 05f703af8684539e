"""One trial: its rows, its steps, and the measuring of them."""

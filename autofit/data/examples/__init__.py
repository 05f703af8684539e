"""From a row to an example: which column plays which part, and what is learned."""

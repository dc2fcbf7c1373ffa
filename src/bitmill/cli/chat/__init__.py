"""`bitmill run`'s answers on a terminal, and its chat."""

"""The thread pool, and plans: lists of steps that one native call runs."""

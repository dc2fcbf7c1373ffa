"""What the server takes on. Past any of these, it refuses at once."""

BODY_BYTES = 32 << 20
BYTES_IN_TRANSIT = 256 << 20  # Of all the bodies that have not been parsed yet.
MEMORY_BYTES = 1 << 30  # For all parsed bodies, grammars and results.
SMALL_BYTES = 1 << 20  # A request that holds less is never refused for what others hold.
CONNECTIONS = 900  # Below the usual limit on open files.
QUEUE = 256  # Requests that run or wait, for each API key. Their further answers, from `n`, may be as many in all.
CHOICES = 128  # For one request: `n`, times its prompts.
TEXTS = 2048  # To embed or rank in one request.
STOPS = 64
STOP_CHARACTERS = 1024
PATIENCE_SECONDS = 60  # With a client that sends its request, or takes a part of its answer.
DRAIN_SECONDS = 600  # For running answers, after SIGTERM.

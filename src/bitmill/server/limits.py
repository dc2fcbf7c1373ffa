"""What the server takes on. Past any of these, it refuses at once."""

BODY_BYTES = 16 << 20
BYTES_IN_TRANSIT = 256 << 20  # Of all the bodies that are still arriving.
QUEUE = 256  # Answers that run or wait, and requests to encoders.
CHOICES = 128  # For one request: `n`, times its prompts.
TEXTS = 2048  # To embed or rank in one request.
STOPS = 64
STOP_CHARACTERS = 1024
PATIENCE_SECONDS = 60  # With a client that sends its body, or takes a part of its answer.
DRAIN_SECONDS = 600  # For running answers, after SIGTERM.

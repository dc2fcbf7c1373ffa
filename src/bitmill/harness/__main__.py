"""The harness's own command line, with bitmill registered."""

from lm_eval.__main__ import cli_evaluate

cli_evaluate()

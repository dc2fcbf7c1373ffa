"""OpenAI's and Anthropic's APIs, over HTTP."""

from bitmill.server.app import create_app

__all__ = ["create_app"]

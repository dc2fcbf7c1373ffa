"""OpenAI's, Anthropic's and Ollama's APIs over HTTP, and a chat page."""

from bitmill.server.app import create_app

__all__ = ["create_app"]

"""Ollama's templates, which are in the language of Go's text/template."""

# It starts such a template's source. Any program that takes that for Jinja fails at once.
MARK = "{{ raise_exception('This template is in the Go language.') }}"

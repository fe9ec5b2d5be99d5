"""Talks to any server of OpenAI's or Anthropic's API, and times it."""

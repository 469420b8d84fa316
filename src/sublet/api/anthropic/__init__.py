"""Anthropic's Messages API, as a translation to the request that OpenAI's routes make."""

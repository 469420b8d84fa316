"""The token masks of structured output."""

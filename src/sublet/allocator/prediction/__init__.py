"""Predictions of a step's time, an answer's length and a workflow's stages."""

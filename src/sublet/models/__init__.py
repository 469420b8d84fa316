"""What a model is made of, and the families that Sublet serves."""

"""The decoder, the sampler, and the `Ops` and `Runner` protocols of back ends."""

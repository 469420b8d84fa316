from testbed.hub import MockHub

__all__ = ["MockHub"]

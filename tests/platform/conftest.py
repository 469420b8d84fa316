from tests.support.control import acme, plane, two_adapters

__all__ = ["acme", "plane", "two_adapters"]

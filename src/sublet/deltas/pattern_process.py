"""Says for each of a tenant's regular expressions which names it is the first to match."""

import re

from sublet.sandbox import child

if __name__ == "__main__":
    channel = child.connect()
    expressions, names, method, limit_s = channel.receive(tuple[list[str], list[str], str, float])
    child.limit_cpu(limit_s)
    for expression in expressions:
        found = set(filter(getattr(re.compile(expression), method), names))
        names = [name for name in names if name not in found]
        channel.send(found)

"""The confined process in which a deploy tries a chat template."""

from sublet import limits
from sublet.sandbox import confined
from sublet.text import templates

if __name__ == "__main__":
    seconds = limits.TEMPLATE_CPU_S, limits.TEMPLATE_CPU_S_PER_MIB
    confined.serve(templates.render, limits.TEMPLATE_MEMORY_BYTES, *seconds)

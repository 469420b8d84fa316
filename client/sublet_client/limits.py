"""The bounds that the client needs to know. docs/limits.md lists them with the server's."""

MIB = 1 << 20

MAX_BODY_BYTES = 8 * MIB
MAX_CONFIG_BYTES = 16 * MIB  # any JSON file but the tokenizer
MAX_MANIFEST_BYTES = 16 * MIB  # the file of `sublet apply`
MAX_NAME_CHARS = 64
MAX_PAGE_ITEMS = 1000

"""Chat templates, tokenizers, detokenizing, tool-call parsers and grammars."""

"""What the other layers use beyond the public names. It may change in any release."""

from .tokenizing import check_extends, read_tokenizer, template_variables

__all__ = ["check_extends", "read_tokenizer", "template_variables"]

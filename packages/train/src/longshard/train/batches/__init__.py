"""Turn a Hugging Face batch into the tokens of one rank."""

"""DFlash: a small model that proposes a block of tokens in one pass, from the hidden states of its target."""

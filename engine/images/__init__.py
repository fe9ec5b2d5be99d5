"""Images in a prompt: their tokens, their encoding between decode steps, and their memory."""

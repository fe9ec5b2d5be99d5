"""The model pool: the models that one server offers, and the loading and unloading of their engines."""

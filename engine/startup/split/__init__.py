"""Plans a model that is split by layers: where to cut it, and what each device must hold."""
